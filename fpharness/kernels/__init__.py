"""The one matrix product, the fused kernels built on it, and the back end that each device gets."""
