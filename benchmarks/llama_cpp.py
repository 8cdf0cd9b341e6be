"""llama.cpp as a contestant. Its programs must be on the PATH, and the gguf package installed.

`llama-batched-bench` feeds tokens of its own and samples none, so its outputs are not compared.
It reports its own time, which leaves out loading.
"""

import json
import os
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.checkpoint import in_another_process, written_once
from benchmarks.rows import SelfTimed

_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
_FILE = "model.gguf"


def timer(
    checkpoint: Callable[[], Path], weights: str, batch: int, prompt: int, new: int
) -> Callable[[], SelfTimed]:
    """Times `batch` prompts, and as many steps as make `new` tokens with the prompts' own."""
    version = (
        _run("llama-batched-bench", "--version").stderr.partition("version: ")[2].split("\n")[0]
    )
    file = in_another_process(partial(_converted, checkpoint, _TYPES[weights]))
    sizes = "-npl", batch, "-npp", prompt, "-ntg", new - 1, "-c", batch * max(prompt + new, 256)
    options = "-m", file, "-t", len(os.sched_getaffinity(0)), "--output-format", "jsonl"

    def call() -> SelfTimed:
        lines = _run("llama-batched-bench", *options, *sizes).stdout.splitlines()
        # With no steps, its rate of steps is printed as nan, which is not JSON.
        report = next(line for line in lines if line.startswith("{")).replace("-nan", "nan")
        return SelfTimed(json.loads(report.replace("nan", "null"))["t"], f"llama.cpp {version}")

    return call


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def _converted(checkpoint: Callable[[], Path], kind: str) -> Path:
    source = checkpoint()

    def write(folder: Path) -> None:
        if kind == "BF16":
            _write_gguf(source, folder / _FILE)
        else:
            _run("llama-quantize", _converted(checkpoint, "BF16"), folder / _FILE, kind)
        (folder / "config.json").touch()

    return written_once(f"{source.name}-{kind}", write) / _FILE


def _write_gguf(folder: Path, file: Path) -> None:
    """The checkpoint's tensors as they are, without a vocabulary: good for timing alone."""
    import gguf
    import torch
    from safetensors import safe_open

    config = json.loads((folder / "config.json").read_text())
    family, depth = config["model_type"], config["num_hidden_layers"]
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(file, family)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(depth)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], depth)
    for shard in folder.glob("*.safetensors"):
        with safe_open(shard, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                name, tensor = (
                    names.get_name(key, try_suffixes=[".weight"]),
                    tensors.get_tensor(key),
                )
                if tensor.ndim == 1:
                    writer.add_tensor(name, tensor.float().numpy())
                else:
                    raw = tensor.view(torch.uint8).numpy()
                    writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
