"""Our own tokenizer, and those of pretrained models."""
