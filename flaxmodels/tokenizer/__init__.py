"""Text to token ids and back, with transformers' calling conventions."""

from flaxmodels.tokenizer.tokenizer import BatchEncoding, Tokenizer

__all__ = ["BatchEncoding", "Tokenizer"]
