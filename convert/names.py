"""The name tables: where each module of our parameter tree lies in a PyTorch checkpoint."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class NameTable:
    """One family's modules, from our name to PyTorch's.

    Modules that map to one name are fused there: equal blocks of rows, in the table's order.

    Attributes:
        prefixes: what may stand before the transformer's names. Exports use the first.
        trunk: the transformer's modules outside its layers.
        layer: the modules of a layer, below `layers.N.`.
        heads: the modules of all heads.
        by_head: entries of `heads` that one head names differently.
        ignored: how the names of tensors end that older files hold and that are not weights.
        aliases: other spellings of a tensor's name, which are read and never written.
    """

    prefixes: tuple[str, ...]
    trunk: Mapping[str, str]
    layer: Mapping[str, str]
    heads: Mapping[str, str]
    by_head: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def canonical(self, name: str) -> str:
        """A stored tensor's name without its prefix, in the spelling that the table uses."""
        prefix = next((prefix for prefix in self.prefixes if name.startswith(prefix)), "")
        return self.aliases.get(name, name.removeprefix(prefix))


_LLAMA_LAYER = {
    "attention_norm": "input_layernorm",
    "attention/q_proj": "self_attn.q_proj",
    "attention/k_proj": "self_attn.k_proj",
    "attention/v_proj": "self_attn.v_proj",
    "attention/o_proj": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp/gate_proj": "mlp.gate_proj",
    "mlp/up_proj": "mlp.up_proj",
    "mlp/down_proj": "mlp.down_proj",
}
_LLAMA = NameTable(
    prefixes=("model.",),
    trunk={"embed_tokens": "embed_tokens", "norm": "norm"},
    layer=_LLAMA_LAYER,
    heads={"decoder": "lm_head", "classifier": "score"},
    ignored=(".rotary_emb.inv_freq",),
)

TABLES = {
    "llama": _LLAMA,
    "gemma2": dataclasses.replace(
        _LLAMA,
        layer={
            **_LLAMA_LAYER,
            "post_attention_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "post_mlp_norm": "post_feedforward_layernorm",
        },
    ),
    "ultrabert": NameTable(
        prefixes=("ultrabert.", "model."),
        trunk={"embed_tokens": "embed_tokens", "norm": "norm"},
        layer=_LLAMA_LAYER,
        heads={
            "head/linear1": "head.linear1",
            "head/linear2": "head.linear2",
            "decoder": "cls",
            "classifier": "classifier",
        },
        by_head={"question-answering": {"classifier": "qa_outputs"}},
        aliases={"head.decoder.weight": "cls.weight"},
    ),
    "modernbert": NameTable(
        prefixes=("model.",),
        trunk={
            "embed_tokens": "embeddings.tok_embeddings",
            "embed_norm": "embeddings.norm",
            "norm": "final_norm",
        },
        layer={
            "attention_norm": "attn_norm",
            "attention/q_proj": "attn.Wqkv",
            "attention/k_proj": "attn.Wqkv",
            "attention/v_proj": "attn.Wqkv",
            "attention/o_proj": "attn.Wo",
            "mlp_norm": "mlp_norm",
            "mlp/gate_proj": "mlp.Wi",
            "mlp/up_proj": "mlp.Wi",
            "mlp/down_proj": "mlp.Wo",
        },
        heads={
            "head/dense": "head.dense",
            "head/norm": "head.norm",
            "decoder": "decoder",
            "classifier": "classifier",
        },
    ),
}
