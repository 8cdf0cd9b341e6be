"""Weights in 8 or 4 bits. docs/quantization.md describes the scheme."""

from flaxmodels.quantization.quantized import SCHEMES, Quantized, scheme_of

__all__ = ["SCHEMES", "Quantized", "scheme_of"]
