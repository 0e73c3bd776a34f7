"""The tokenizer that we train ourselves, and the tokenizers of pretrained models."""
