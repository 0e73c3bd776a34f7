"""The matmul that every layer uses, the fused operators built on it, and a back end for each device."""
