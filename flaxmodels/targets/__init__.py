"""Classes, tags and answers as the heads' targets, and back: for pipelines, scores and training."""
