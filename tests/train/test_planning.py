import json

import pytest

from flaxmodels.cli import main
from flaxmodels.configs import config_from_dict
from flaxmodels.configs.errors import UserError
from flaxmodels.configs.run_files import load_run_config
from flaxmodels.sharding import make_mesh
from flaxmodels.train import TrainStep, plan
from flaxmodels.train.step import model_config
from tests.h100 import absent_h100s


@pytest.mark.parametrize("size", ["150M", "380M"])
def test_the_long_stages_model_is_the_published_one(shared, size):
    published = json.loads((shared / f"reference/configs/UltraBERT-{size}/config.json").read_text())
    ours = model_config(load_run_config(f"ultrabert-{size}-32k"))
    assert ours == config_from_dict(published, architectures=(), dtype=None)


def test_the_papers_run_on_256_chips(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(
            ["plan", "ultrabert-150m", "stop_at=null", "--topology=v5p-512", "--mfu=0.5", "--json"]
        )
    made = json.loads(capsys.readouterr().out)
    assert made["mesh"] == {"replica": 16, "fsdp": 16, "tensor": 1} and made["fits"]
    assert made["exported_parameters"] == 189_960_960
    assert made["tokens"] == pytest.approx(2e12, rel=1e-5)
    # The layers' kernels, the heads at 14% of the tokens, and 8 global and 16 banded layers.
    head = 2 * 768**2 + 49_152 * 768
    per_token = 6 * 113_246_208 + 6 * 0.14 * head + 12 * 768 * (8 * 2048 + 16 * 249)
    assert made["flops"] == pytest.approx(2e12 * per_token, rel=1e-4)
    assert made["days"] == pytest.approx(made["flops"] / (0.5 * 256 * 459e12) / 86_400)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "topology", "mesh", "fits"),
    [
        ("ultrabert-380m-32k", "v5p-512", (16, 8, 2), True),
        ("ultrabert-1.3b", "4xv6e-64", (16, 16, 1), True),
        ("ultrabert-380m-32k", "v5e-256", (16, 8, 2), False),
        ("ultrabert-150m", "h100-16", (2, 8, 1), False),
    ],
)
def test_other_presets_and_topologies(preset, topology, mesh, fits):
    made = plan(preset, topology=topology)
    assert (tuple(made.mesh.values()), made.fits) == (mesh, fits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topology": "a100-8"}, "a chip among v5e, v5p, v6e, h100"),
        ({"topology": "v5p-7"}, "counts cores"),
        ({"topology": "v5e-8", "mfu": 40}, "such as 0.4"),
    ],
)
def test_a_bad_request_is_named(options, message):
    with pytest.raises(UserError, match=message):
        plan("ultrabert-150m", **options)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["150m", "380m"])
@pytest.mark.parametrize(("stage", "batch_size"), [("", 64), ("-32k", 8)])
def test_memory_is_within_a_fifth_of_the_h100_compilers(size, stage, batch_size):
    mesh = make_mesh(devices=absent_h100s(8))
    config = load_run_config(
        f"ultrabert-{size}{stage}", {"batch_size": batch_size, "attention": "gpu"}
    )
    found = TrainStep(config, mesh).lower().compile().memory_analysis()
    held = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    ratio = plan(config, topology="h100-8").memory_bytes / (held + found.temp_size_in_bytes)
    assert ratio == pytest.approx(1, abs=0.2)
