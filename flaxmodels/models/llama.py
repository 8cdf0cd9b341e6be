"""Llama: UltraBERT's transformer, which its config makes causal and global in every layer."""

from flaxmodels.models import decoder_heads
from flaxmodels.models.ultrabert import UltrabertModel


class LlamaModel(UltrabertModel):
    pass


class LlamaForCausalLM(decoder_heads.CausalLM):
    transformer = LlamaModel


class LlamaForSequenceClassification(decoder_heads.LastTokenClassifier):
    transformer = LlamaModel


class LlamaForTokenClassification(decoder_heads.EachTokenClassifier):
    transformer = LlamaModel
