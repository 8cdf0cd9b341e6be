"""What a model sows into "losses" joins the loss of every objective."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.train import train
from tests.support.helpers import assert_close, tiny_model
from tests.train import tiny, tuning

pytestmark = pytest.mark.usefixtures("quick_compile")

SLOPE = 0.25
PAIRS = {
    "embed": lambda a, b: {"query": a, "positive": b},
    "dpo": lambda a, b: {"prompt": "a", "chosen": a, "rejected": b},
}


def sowing(call, args, kwargs, context):
    """The transformer's last norm sows `SLOPE` times the sum of its scales."""
    output, module = call(*args, **kwargs), context.module
    if module.name == "norm" and "head" not in module.path and context.method_name == "__call__":
        module.sow("losses", "router", SLOPE * module.get_variable("params", "scale").sum())
    return output


@pytest.mark.parametrize(("preset", "accumulation"), [("dpo", 2), ("embed", 2)])
def test_the_term_and_its_gradient_count_once(tmp_path, preset, accumulation):
    model, params = tiny_model("gemma2", "causal-lm", num_hidden_layers=1, vocab_size=300)
    fm.LoadedModel(model, params, tiny.tokenizer()).save(tmp_path / "init")
    texts = tiny.documents(16)
    data = tuning.write_records(tmp_path / "a.jsonl", map(PAIRS[preset], texts[:8], texts[8:]))
    config = tuning.tuning_config(preset, tmp_path / "init", data, {"accumulation": accumulation})
    step, state, feed = tuning.first_step(config)
    keys = jax.random.split(jax.random.key(0), accumulation)

    def gradients():
        with jax.set_mesh(step.mesh):
            return jax.jit(lambda *args: step.gradients(*args))(state, feed.training[0], keys)

    expected, plain_sums = gradients()
    with nn.intercept_methods(sowing):
        found, sums = gradients()
    scale = params["model"]["norm"]["scale"]
    assert_close(sums.pop("sown") / accumulation, SLOPE * jnp.sum(scale))
    jax.tree.map(assert_close, sums, plain_sums)
    expected.get("model", expected)["norm"]["scale"] += SLOPE
    jax.tree.map(assert_close, found, expected)


def test_a_run_logs_the_term_but_not_its_teachers(tmp_path, corpus_file):
    model, params = tiny_model("ultrabert", num_hidden_layers=1, vocab_size=300)
    fm.LoadedModel(model, params, tiny.tokenizer()).save(tmp_path / "teacher")
    settings = {"out": tmp_path / "run", "data.train": corpus_file, "steps": 1}
    settings |= {"objective.teacher": tmp_path / "teacher", "objective.mask_ratios": [0.2]}
    with nn.intercept_methods(sowing):
        line = train(tiny.tiny_config(settings)).metrics
    assert line["loss_sown"] == SLOPE * tiny.SETTINGS["model.hidden_size"]
    np.testing.assert_allclose(line["loss"], line["loss_mask_20"] + line["loss_sown"], rtol=1e-6)
