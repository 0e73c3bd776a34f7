"""Fused CPU kernels, which are compiled on first use. Read ``jit/language.py`` first, to see how one is written.

Each kernel has a reference in plain torch, next to the code that calls it. ``availability.py`` chooses between the two.

- The matmul: ``gemm.py``, ``packing.py``, ``prepacked.py`` and ``quantization.py``.
- Layers: ``attention.py``, ``lstm_cell.py``, ``recurrence.py``, ``norm.py`` and ``dropout.py``.
- Losses and decoding: ``softmax.py``, ``r_drop.py`` and ``search.py``.
- The update: ``adam.py`` and ``gradient_norm.py``.
- Shared parts: ``sums.py``, and ``hashing.py`` and ``twister.py`` for random numbers.
"""
