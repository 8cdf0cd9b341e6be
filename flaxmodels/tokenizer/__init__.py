"""Text to token ids and back, with transformers' calling conventions."""

from flaxmodels.tokenizer.encoding import BatchEncoding
from flaxmodels.tokenizer.tokenizer import Tokenizer

__all__ = ["BatchEncoding", "Tokenizer"]
