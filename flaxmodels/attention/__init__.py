"""One attention function, for bands, causal windows and global layers, on every platform."""

from flaxmodels.attention.api import attention, attention_weights
from flaxmodels.ops.mask import PADDING, Window

__all__ = ["PADDING", "Window", "attention", "attention_weights"]
