"""Logits as probabilities, on the host."""

import numpy as np

from flaxmodels.errors import UserError


def finite(values: np.ndarray) -> np.ndarray:
    """Refuses NaN, of which argmax would make the first class, and which JSON cannot hold."""
    if not np.isfinite(values).all():
        raise UserError("The model gives NaN or infinity: check its weights, and avoid float16.")
    return values


def log_softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    shifted = logits - logits.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(log_softmax(logits))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
