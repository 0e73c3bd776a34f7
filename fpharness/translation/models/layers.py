"""The layers of our models. Each holds the weights, and calls a kernel that computes in the current mode."""

from typing import Any

from torch import Tensor, nn

from fpharness.kernels.dispatch.scope import through_the_scope
from fpharness.kernels.ops.cross_entropy import loss_terms
from fpharness.kernels.ops.dropout import dropout
from fpharness.kernels.ops.linear import linear_layer
from fpharness.kernels.ops.lstm import lstm_outputs, lstm_step
from fpharness.kernels.ops.norm import layer_norm


class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        with through_the_scope():
            return super().forward(ids)


class Linear(nn.Linear):
    plain_linear = True  # so that a torchao export may replace it

    def forward(self, inputs: Tensor) -> Tensor:
        return linear_layer(inputs, self.weight, self.bias)


class Classifier(Linear):
    """Maps decoder states to logits. Given labels, it runs the fused loss instead, and returns its two terms."""

    def forward(self, states: Tensor, labels: Tensor | None = None) -> Any:
        return super().forward(states) if labels is None else loss_terms(states, self.weight, self.bias, labels)


class LSTM(nn.LSTM):
    """A single-layer, batch-first LSTM."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, batch_first=True)

    def forward(self, inputs: Tensor, padding: Tensor | None = None, state: list[Tensor] | None = None) -> Any:  # type: ignore[override]
        """Return the outputs for sentences [B, T, I]. Given ``state`` (h, c), step once on inputs [N, I]."""
        weights: Any = self.all_weights[0]
        if state is not None:
            return lstm_step(inputs, state, weights)
        return lstm_outputs(inputs, weights, padding, self.training)


class LayerNorm(nn.LayerNorm):
    def forward(self, values: Tensor) -> Tensor:
        return layer_norm(values, self.weight, self.bias, self.eps)


class Dropout(nn.Module):
    hashed = True  # see the recipe key train.dropout_masks

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p, self.hashed) if self.training and self.p else values
