"""The chunked losses against a few lines of PyTorch in float64."""

from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxmodels.errors import UserError
from flaxmodels.layers.linear import Unembed
from flaxmodels.models import Gemma2ForCausalLM, init_params
from flaxmodels.train.objectives import vocabulary_loss
from flaxmodels.train.objectives.vocabulary_loss import (
    Prediction,
    TeacherTargets,
    cross_entropy_sum,
    label_log_probs,
    loss_sums,
    predict,
)
from tests.support.helpers import assert_close, tiny_model

torch = pytest.importorskip("torch")
functional = torch.nn.functional
pytestmark = pytest.mark.usefixtures("quick_compile")

VOCABULARY, TARGETS = 11, (2, 21)
RNG = np.random.default_rng(0)
LABELS = np.where(RNG.random(TARGETS) < 0.3, -100, RNG.integers(VOCABULARY, size=TARGETS))


@pytest.fixture(autouse=True)
def three_chunks(monkeypatch):
    monkeypatch.setattr(vocabulary_loss, "CHUNK_LOGITS", VOCABULARY * 8)


class Head(nn.Module):
    soft_cap: float | None
    config, dtype = SimpleNamespace(vocab_size=VOCABULARY), jnp.float32

    @nn.compact
    def predict(self, hidden):
        decoder = Unembed(VOCABULARY, self.dtype, nn.initializers.zeros, True, name="decoder")
        logits, cap = decoder(hidden, None), self.soft_cap
        return cap * jnp.tanh(logits / cap) if cap else logits


def drawn(width, soft_cap):
    rng = np.random.default_rng(width)
    shapes = (*TARGETS, width), (VOCABULARY, width), (VOCABULARY,)
    hidden, table, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
    bias -= 0 if soft_cap else 170  # Where UltraBERT's logits lie.
    return Prediction(hidden, {"decoder": {"embedding": table, "bias": bias}}, Head(soft_cap))


def in_torch(prediction):
    tensors = jax.tree.map(lambda x: torch.tensor(x).double().requires_grad_(), prediction)
    decoder, cap = tensors.params["decoder"], prediction.model.soft_cap
    logits = tensors.hidden @ decoder["embedding"].T + decoder["bias"]
    return tensors, cap * torch.tanh(logits / cap) if cap else logits


def token_losses(logits):
    return functional.cross_entropy(logits.mT, torch.tensor(LABELS), reduction="none")


def assert_same_loss_and_gradients(function, prediction, tensors, expected):
    value, gradients = jax.jit(jax.value_and_grad(function))(prediction)
    expected.backward()
    assert_close(value, expected)
    assert_close(jax.jit(function)(prediction), expected)
    jax.tree.map(lambda ours, theirs: assert_close(ours, theirs.grad), gradients, tensors)


@pytest.mark.parametrize(("soft_cap", "chunk_logits"), [(None, 88), (2.0, 88), (None, 1 << 20)])
def test_the_summed_cross_entropy(monkeypatch, soft_cap, chunk_logits):
    monkeypatch.setattr(vocabulary_loss, "CHUNK_LOGITS", chunk_logits)
    prediction = drawn(6, soft_cap)
    tensors, logits = in_torch(prediction)
    expected = 0.3 * token_losses(logits).sum()
    assert_same_loss_and_gradients(
        lambda each: 0.3 * cross_entropy_sum(each, LABELS), prediction, tensors, expected
    )


def test_log_probabilities_take_any_function_after_them():
    prediction = drawn(6, 2.0)
    tensors, logits = in_torch(prediction)
    assert_close(jax.jit(label_log_probs)(prediction, LABELS), -token_losses(logits))
    expected = torch.sin(-token_losses(logits)).sum()
    assert_same_loss_and_gradients(
        lambda each: jnp.sin(label_log_probs(each, LABELS)).sum(), prediction, tensors, expected
    )


@pytest.mark.parametrize(
    ("caps", "temperature", "share"), [((None, None), 1.0, 1.0), ((2.0, 3.0), 2.5, 0.7)]
)
def test_the_divergence_from_a_wider_teacher(caps, temperature, share):
    student, teacher = drawn(6, caps[0]), drawn(9, caps[1])
    tensors, logits = in_torch(student)
    own, wanted = (torch.log_softmax(x / temperature, -1) for x in (logits, in_torch(teacher)[1]))
    each = functional.kl_div(own, wanted, reduction="none", log_target=True).sum(-1)
    divergence = temperature**2 * each[LABELS != -100].sum()
    cross_entropy = token_losses(logits).sum()

    targets = TeacherTargets(teacher, temperature, share)
    found = jax.jit(loss_sums)(student, LABELS, targets)
    assert_close(found.divergence, divergence)
    assert_close(found.cross_entropy, cross_entropy)
    expected = share * divergence + (1 - share) * cross_entropy
    assert_same_loss_and_gradients(
        lambda each: loss_sums(each, LABELS, targets).total, student, tensors, expected
    )


class CosineHead(Gemma2ForCausalLM):
    """A researcher's head, with a step before the projection and a new weight after it."""

    @nn.compact
    def predict(self, hidden, deterministic=True):
        unit = hidden / jnp.linalg.norm(hidden, axis=-1, keepdims=True)
        return self.param("gain", nn.initializers.constant(3.0), ()) * super().predict(unit)


class SowingHead(Gemma2ForCausalLM):
    def predict(self, hidden, deterministic=True):
        self.sow("losses", "size", hidden.mean())
        return super().predict(hidden)


def with_head(head):
    model = head(tiny_model("gemma2", "causal-lm", num_hidden_layers=1)[0].config)
    hidden = RNG.standard_normal((*TARGETS, model.config.hidden_size), np.float32)
    return model, init_params(model, jax.random.key(0)), hidden


def test_a_changed_head_changes_the_loss_and_its_gradients():
    model, params, hidden = with_head(CosineHead)

    def chunked(params, hidden):
        return cross_entropy_sum(predict(model, params, hidden), LABELS)

    def plain(params, hidden):
        log_probs = jax.nn.log_softmax(model.apply({"params": params}, hidden, method="predict"))
        return -(log_probs * jax.nn.one_hot(LABELS, log_probs.shape[-1])).sum()

    both = [jax.jit(jax.value_and_grad(loss, (0, 1)))(params, hidden) for loss in (chunked, plain)]
    assert both[0][1][0]["gain"] != 0
    jax.tree.map(assert_close, *both)


def test_a_loss_that_the_head_sows_is_refused_and_not_lost():
    model, params, hidden = with_head(SowingHead)
    with pytest.raises(UserError, match="cannot sow a loss"):
        jax.grad(lambda x: cross_entropy_sum(predict(model, params, x), LABELS))(hidden)
