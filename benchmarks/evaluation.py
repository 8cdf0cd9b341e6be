"""`flaxmodels eval` beside the PyTorch route, in float32, as whole commands: start-up is included.

Our first call starts with an empty compilation cache, and the timed one reuses it. The rows need
the outside data in ../shared, and ModernBERT-base and SmolLM2 from the hub.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.checkpoint import CONFIG, SCRATCH_VARIABLE, written_once
from benchmarks.rows import TOLERANCES, Contestant, Row

MODERNBERT, SMOLLM2 = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"

_DATA = Path(os.environ.get("FLAXMODELS_SHARED") or Path(__file__).parents[2] / "shared") / "data"
_METRICS = {"perplexity": ["perplexity"], "retrieval": ["ndcg@10", "recall@100", "mrr@10"]}
_WINDOW, _STRIDE = 2048, 1024
# Characters of WikiText-2; SciFact's test queries and unjudged abstracts for ModernBERT-base.
_WORKLOADS = {"cpu": (22_000, 20, 10), "cuda": (1_280_000, 300, 4900)}
_SMALL = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "head_dim": 64}

# A task, and what makes its model and its data.
Job = tuple[str, Callable[[], Any], Callable[[], Path]]


def rows(device: str) -> Iterator[Row]:
    if not _DATA.is_dir():
        return
    characters, queries, others = _WORKLOADS[device]
    job = "perplexity", partial(_downloaded, SMOLLM2), partial(_wikitext, characters)
    contestants = [
        _ours(job, f"--max-length={_WINDOW}", f"--stride={_STRIDE}"),
        _peer("transformers", job, _WINDOW, _STRIDE, device),
    ]
    yield Row("wikitext2-smollm2", contestants, characters, TOLERANCES["float32"], "chars")

    best = (4,) if device == "cpu" else (32, 256)
    for name, model, cut, sizes in [
        ("scifact-small", _small_encoder, (300, 500), {32, *best}),
        ("scifact-modernbert", partial(_downloaded, MODERNBERT), (queries, others), best),
    ]:
        job = "retrieval", model, partial(_scifact, *cut)
        peers = [_peer(f"sentence-transformers-{n}", job, n, device) for n in sorted(sizes)]
        yield Row(name, [_ours(job), *peers], cut[0], TOLERANCES["float32"], "queries")


def cut_scifact(source: Path, target: Path, queries: int, others: int) -> None:
    """The first test queries, their abstracts, and the first of the other abstracts."""
    header, *lines = (source / "qrels/test.tsv").read_text().splitlines(keepends=True)
    kept = list(dict.fromkeys(line.split()[0] for line in lines))[:queries]
    lines = [line for line in lines if line.split()[0] in kept]
    judged = {line.split()[1] for line in lines}
    with (source / "corpus.jsonl").open("rb") as file:
        corpus = {json.loads(line)["_id"]: line for line in file}
    wanted = judged.union([name for name in corpus if name not in judged][:others])
    (target / "qrels").mkdir(parents=True)
    (target / "qrels/test.tsv").write_text("".join([header, *lines]))
    (target / "queries.jsonl").write_bytes((source / "queries.jsonl").read_bytes())
    (target / "corpus.jsonl").write_bytes(b"".join(corpus[x] for x in corpus if x in wanted))


def _scifact(queries: int, others: int) -> Path:
    def write(folder: Path) -> None:
        cut_scifact(_DATA / "scifact", folder / "data", queries, others)
        (folder / "config.json").touch()

    return written_once(f"scifact-{queries}-{others}", write) / "data"


def _wikitext(characters: int) -> Path:
    def write(folder: Path) -> None:
        text = (_DATA / "wikitext2/wiki.test.raw").read_text("utf-8")[:characters]
        (folder / "wiki.txt").write_text(text[: text.rindex("\n") + 1], "utf-8")
        (folder / "config.json").touch()

    return written_once("wikitext", write) / "wiki.txt"


def _downloaded(name: str) -> str:
    from flaxmodels.convert.folders import open_folder

    folder = open_folder(name)
    for file in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        folder.path(file)
    return name


def _small_encoder() -> Path:
    """Six of UltraBERT's layers at a width of 128, with random weights."""

    def write(folder: Path) -> None:
        import jax

        import flaxmodels as fm

        tokenizer = fm.Tokenizer.load(MODERNBERT)
        shape = {"vocab_size": len(tokenizer), "num_hidden_layers": 6, **_SMALL}
        model = fm.UltrabertModel(fm.UltrabertConfig.from_dict(CONFIG | shape))
        fm.LoadedModel(model, fm.init_params(model, jax.random.key(0)), tokenizer).save(folder)

    return written_once("small-encoder", write)


def _ours(job: Job, *options: str) -> Contestant:
    task, model, data = job

    def prepare() -> Callable[[], Any]:
        cache = f"{os.environ[SCRATCH_VARIABLE]}/compiled-{os.getpid()}"
        caching = {"JAX_ENABLE_COMPILATION_CACHE": "true", "JAX_COMPILATION_CACHE_DIR": cache}
        inputs = model(), f"--task={task}", f"--data={data()}", "--dtype=float32", "--json"
        return partial(_run, task, ["-m", "flaxmodels", "eval", *inputs, *options], caching)

    return Contestant("flaxmodels", "jax", prepare, ours=True, in_child=True)


def _peer(name: str, job: Job, *options: Any) -> Contestant:
    task, model, data = job

    def prepare() -> Callable[[], Any]:
        script = Path(__file__).with_name("pytorch_eval.py")
        return partial(_run, task, [script, task, model(), data(), *options], {})

    return Contestant(name, "torch", prepare, in_child=True)


def _run(task: str, arguments: list[Any], environment: dict[str, str]) -> list[list[float]]:
    output = subprocess.check_output(
        [sys.executable, "-P", *map(str, arguments)],
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment,
    )
    return [[json.loads(output)[name] for name in _METRICS[task]]]
