"""llama.cpp as a contestant. Its programs must be on the PATH, and the gguf package installed.

`llama-batched-bench` feeds tokens of its own and samples none, so its outputs are not compared.
It reports its own time, which leaves out loading.
"""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import programs
from benchmarks.harness.files import written_once
from benchmarks.harness.rows import Call
from benchmarks.harness.setting import inputs_folder

_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
_FILE = "model.gguf"


def timer(checkpoint: Callable[[], Path], weights: str, batch: int, prompt: int, new: int) -> Call:
    """Times `batch` prompts, and as many steps as make `new` tokens with the prompts' own."""
    file = _gguf(checkpoint().name, _TYPES[weights]) / _FILE
    sizes = "-npl", batch, "-npp", prompt, "-ntg", new - 1, "-c", batch * max(prompt + new, 256)
    options = "-m", file, "-t", os.cpu_count(), "--output-format", "jsonl"

    def call() -> programs.ProgramRun:
        ran = programs.run(["llama-batched-bench", *options, *sizes])
        line = next(line for line in ran.printed.splitlines() if line.startswith("{"))
        # With no steps, its rate of steps is printed as nan, which is not JSON.
        report = json.loads(line.replace("-nan", "nan").replace("nan", "null"))
        return dataclasses.replace(ran, seconds=report["t"])

    return call


@written_once
def _gguf(folder: Path, checkpoint: str, kind: str) -> None:
    _write_gguf(inputs_folder() / checkpoint, folder / _FILE)
    if kind != "BF16":
        source = (folder / _FILE).rename(folder / "source.gguf")
        programs.run(["llama-quantize", source, folder / _FILE, kind])
        source.unlink()


def _write_gguf(folder: Path, file: Path) -> None:
    """Writes the checkpoint's tensors unchanged and without a vocabulary, for timing alone."""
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
