"""Width pruning, as in UltraBERT's recipe (arXiv 2610.15028, appendix A.2)."""
