"""Beginning a run from a pretrained model."""
