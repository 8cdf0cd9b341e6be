"""Logits as probabilities, on the host."""

import numpy as np

from flaxmodels.configs.errors import UserError


def finite(logits: np.ndarray) -> np.ndarray:
    """Refuses NaN, of which argmax would make the first class."""
    if not np.isfinite(logits).all():
        raise UserError("The model gives NaN or infinite logits: check its weights and its dtype.")
    return logits


def log_softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    shifted = logits - logits.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(log_softmax(logits))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
