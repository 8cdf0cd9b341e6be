"""Stores one sample of each format, with what this release computes from it, in an archive.

    python tests/stored/record.py tests/stored/version-N.tar.xz

Run it with the last release that writes a format's version, and never again for that version.
`--models-only` is for the first release, which had two families and no quantization.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np

import flaxmodels as fm
from flaxmodels.train import tokenize, train
from flaxmodels.train.data.bpe import train_tokenizer
from flaxmodels.train.data.store import MegatronStore

WORDS = ["the", "quick", "fox", "jumps", "over", "a", "lazy", "dog", "café"]
# It is longer than every model's window.
TEXT = "the lazy café dog"

SHAPE = {
    "vocab_size": 270,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
DECODER = {"num_key_value_heads": 1, "head_dim": 4}
FAMILIES = {
    "Ultrabert": {"sliding_window": 2, "prediction_head_size": 4},
    "ModernBert": {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 0},
    "Gemma2": {**DECODER, "sliding_window": 4, "query_pre_attn_scalar": 2},
    "Llama": DECODER,
}

RUN = {
    "steps": 4,
    "batch_size": 8,
    "dtype": "float32",
    "attention": "reference",
    "data.length": 32,
    "data.holdout": 0.2,
    "optimizer.learning_rate": 1e-2,
    "optimizer.warmup_steps": 1,
    "checkpoint.every": 2,
    "checkpoint.keep": 2,
    "eval.every": 2,
    "eval.batches": 1,
    "log.every": 1,
}
DOCUMENTS, RECORDS = {"data.train": "documents.jsonl"}, {"data.train": "records.jsonl"}
# Each run's preset and settings.
RUNS = {
    "pretraining": (
        "tiny-mlm",
        {
            **DOCUMENTS,
            "init": "start/Ultrabert",
            "model.attention_dropout": 0.1,
            "objective.mask_ratios": [0.2, 0.5],
        },
    ),
    "distillation": (
        "tiny-clm",
        {**DOCUMENTS, "init": "start/Llama", "objective.teacher": "gemma2"},
    ),
    "classification": ("classify", {**RECORDS, "init": "start/ModernBert"}),
    "lora": ("sft", {**RECORDS, "init": "llama", "lora.rank": 2}),
}


def random_model(family, head, tokenizer, **changes):
    config = getattr(fm, f"{family}Config")(**SHAPE | FAMILIES[family] | changes)
    model = getattr(fm, family + head)(config)
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        # Weights with few distinct values keep the archive small.
        is_scale = path[-1].key == "scale" and family != "Gemma2"
        return (is_scale + rng.integers(-4, 5, leaf.shape) / 8).astype(np.float32)

    shapes = jax.eval_shape(lambda: fm.init_params(model, jax.random.key(0)))
    return fm.LoadedModel(model, jax.tree_util.tree_map_with_path(draw, shapes), tokenizer)


def outputs_of(folder):
    """The ids of `TEXT`, and a few of the logits that the model in `folder` gives for them."""
    model = fm.load(folder, dtype="float32")
    ids = model.tokenizer.encode(TEXT)
    return {"ids": ids, "logits": np.asarray(model([ids]).logits)[..., :3].tolist()}


def save_models(tokenizer, all_families):
    random_model("Ultrabert", "ForMaskedLM", tokenizer).save("ultrabert")
    random_model("ModernBert", "ForMaskedLM", tokenizer).save("modernbert", format="orbax")
    if not all_families:
        return
    random_model("Llama", "ForCausalLM", tokenizer).save("llama")
    random_model("Gemma2", "ForCausalLM", tokenizer).save("gemma2", format="orbax")
    fm.load("gemma2", quantize="int8").save("int8")
    # Four-bit weights share a scale in groups, so their matrices must be wider.
    wide = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
    random_model("Llama", "ForCausalLM", tokenizer, tie_word_embeddings=True, **wide).save("wide")
    fm.load("wide", quantize="int4").save("int4")
    shutil.rmtree("wide")


def save_run(name):
    """Trains to the end, then leaves the folder as a kill after step 2 would."""
    preset, settings = RUNS[name]
    train(preset, {"out": name, **RUN, **settings})
    lines = Path(name, "metrics.jsonl").read_text().splitlines()
    expected = {"metrics": [json.loads(line) for line in lines], "export": outputs_of(name)}
    for folder in ("export", "checkpoints/4", "tensorboard"):
        shutil.rmtree(Path(name, folder))
    # A LoRA checkpoint is no whole model.
    return expected | {"checkpoint": None if name == "lora" else outputs_of(name)}


def write_lines(file, records):
    Path(file).write_text("".join(json.dumps(record) + "\n" for record in records))


def save_all(models_only):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(60)]
    tokenizer = train_tokenizer(texts, SHAPE["vocab_size"])
    save_models(tokenizer, all_families=not models_only)
    expected = {"text": TEXT, "models": {x.name: outputs_of(x) for x in sorted(Path().iterdir())}}
    if models_only:
        return expected

    # Trained weights and moments do not compress, so the runs start from still smaller models.
    narrow = {"hidden_size": 4, "intermediate_size": 4, "tie_word_embeddings": True}
    for family in ("Ultrabert", "ModernBert", "Llama"):
        head = "ForCausalLM" if family == "Llama" else "ForMaskedLM"
        random_model(family, head, tokenizer, **narrow).save(f"start/{family}")
    write_lines("documents.jsonl", ({"text": text} for text in texts))
    write_lines(
        "records.jsonl",
        (
            {"text": text, "label": WORDS[n % 3], "prompt": WORDS[n % 3], "completion": text}
            for n, text in enumerate(texts[:30])
        ),
    )
    # The store's manifest digests its input's time, which the archive sets to 0.
    os.utime("documents.jsonl", (0, 0))
    store = MegatronStore(str(tokenize("documents.jsonl", "store", tokenizer).store))
    spans = itertools.pairwise(store.starts(0, store.documents))
    expected["store"] = [store.read(*span).tolist() for span in spans]
    found = fm.verify("ultrabert", record="ultrabert.trace", text=" ".join(texts), length=8)
    assert found.passed
    expected["stages"] = [stage.name for stage in found.stages]
    return expected | {"runs": {name: save_run(name) for name in RUNS}}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=lambda name: Path(name).resolve())
    parser.add_argument("--models-only", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)  # As in the tests, so that dropout draws alike.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        expected = save_all(options.models_only)
        Path("expected.json").write_text(json.dumps(expected))
        # Orbax notes where it wrote, and never reads the note.
        for note in Path().rglob("commit_success.txt"):
            note.write_text(note.read_text().replace(f"{Path.cwd()}/", ""))
        for file in filter(Path.is_file, Path().rglob("*")):
            assert Path(scratch).name.encode() not in file.read_bytes(), file
        with tarfile.open(options.archive, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)


if __name__ == "__main__":
    main()
