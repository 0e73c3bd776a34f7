"""Explaining an overflow, finding a hidden one, and measuring gradients."""
