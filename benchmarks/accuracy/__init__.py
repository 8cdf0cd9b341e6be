"""What the presets classify, ner and qa reach from ModernBERT-base, beside transformers."""
