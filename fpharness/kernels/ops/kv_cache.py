"""A search's attention to the steps that it has taken."""

import torch
from torch import Tensor

from fpharness.kernels.cpu import search as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.dispatch.scope import as_written, current_mode, mode_for
from fpharness.kernels.matmul import Matmul
from fpharness.kernels.ops.multi_head_attention import multi_head_attention

_FIRST_STEPS = 16  # that there is room for


class KVCache:
    """The keys and values of every hypothesis that there has been, a row for each.

    Rows are only ever added. A hypothesis is the numbers of its rows, so a beam is reordered without moving any.
    """

    def __init__(self) -> None:
        self.count, self._rows = 0, torch.empty(2, 0, 0)

    def _add(self, keys: Tensor, values: Tensor) -> None:
        first, self.count = self.count, self.count + keys.shape[0]
        if not first or self.count > self._rows.shape[1]:
            old, self._rows = self._rows, keys.new_empty(2, 2 * first + _FIRST_STEPS * len(keys), keys.shape[1])
            if first:
                self._rows[:, :first] = old[:, :first]
        self._rows[0, first : self.count], self._rows[1, first : self.count] = keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, heads: int, cache_indices: Tensor) -> Tensor:
        """Add a step's ``keys`` and ``values`` [B, K, H]. A query sees its ``cache_indices`` [B, K, steps]."""
        mode = mode_for(current_mode(), (queries, keys, values))
        with as_written(queries.device):
            product, shape = Matmul(mode, queries.device), queries.shape
            queries, keys, values = (product.result(part).flatten(0, 1) for part in (queries, keys, values))
            self._add(keys, values)
            cache_indices = cache_indices.flatten(0, 1)
            if (
                not torch.is_grad_enabled()
                and fusable(queries, self._rows)
                and 0 < cache_indices.shape[1] <= kernel.MOST_STEPS
            ):
                return kernel.attend(queries, self._rows[:, : self.count], heads, cache_indices).view(shape)
        keys, values = self._rows[:, cache_indices]
        return multi_head_attention(queries[:, None], keys, values, heads).reshape(shape)
