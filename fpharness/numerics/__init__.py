"""Formats, modes, plans and targets as data; reference rounding and quantization; and tensor helpers."""
