"""Formats, modes and plans as data; rounding; and tensor helpers."""
