"""The KV cache, for the decoder's self-attention during a search."""

import torch
from torch import Tensor

from fpharness.kernels.cpu import search as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.dispatch.scope import as_written, current_mode, mode_for
from fpharness.kernels.matmul import Matmul
from fpharness.kernels.ops.multi_head_attention import multi_head_attention

_INITIAL_STEPS = 16  # the cache starts with room for this many decoding steps


class KVCache:
    """Stores one row of keys and values for each hypothesis at each step.

    Rows are only appended. A hypothesis is a list of row indices, so reordering the beam moves no keys or values.
    """

    def __init__(self) -> None:
        self.count, self._rows = 0, torch.empty(2, 0, 0)

    def _append(self, keys: Tensor, values: Tensor) -> None:
        first, self.count = self.count, self.count + keys.shape[0]
        if not first or self.count > self._rows.shape[1]:
            old, self._rows = self._rows, keys.new_empty(2, 2 * first + _INITIAL_STEPS * len(keys), keys.shape[1])
            if first:
                self._rows[:, :first] = old[:, :first]
        self._rows[0, first : self.count], self._rows[1, first : self.count] = keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, heads: int, cache_indices: Tensor) -> Tensor:
        """Append a step's ``keys`` and ``values`` [B, K, H], and attend to the rows ``cache_indices`` [B, K, T]."""
        mode = mode_for(current_mode(), (queries, keys, values))
        with as_written(queries.device):
            matmul, shape = Matmul(mode, queries.device), queries.shape
            queries, keys, values = (matmul.result(part).flatten(0, 1) for part in (queries, keys, values))
            self._append(keys, values)
            cache_indices = cache_indices.flatten(0, 1)
            steps = cache_indices.shape[1]
            if not torch.is_grad_enabled() and fusable(queries, self._rows) and 0 < steps <= kernel.MOST_STEPS:
                return kernel.attend(queries, self._rows[:, : self.count], heads, cache_indices).view(shape)
        keys, values = self._rows[:, cache_indices]
        return multi_head_attention(queries[:, None], keys, values, heads).reshape(shape)
