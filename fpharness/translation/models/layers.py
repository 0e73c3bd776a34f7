"""The layers that our models are built from. Each holds weights, and leaves the arithmetic to a kernel."""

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
    def forward(self, inputs: Tensor) -> Tensor:
        return linear_layer(inputs, self.weight, self.bias)


class Classifier(Linear):
    """Maps decoder states to logits or, given the labels, straight to the two summed terms of the loss."""

    def forward(self, states: Tensor, labels: Tensor | None = None) -> Any:
        return super().forward(states) if labels is None else loss_terms(states, self.weight, self.bias, labels)


class LSTM(nn.LSTM):
    """One batch-first layer."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, batch_first=True)

    def forward(self, inputs: Tensor, padding: Tensor | None = None, state: list[Tensor] | None = None) -> Any:  # type: ignore[override]
        """The outputs for whole sentences [B, T, I] or, given the ``state`` [h, c], the next one for a step [N, I]."""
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
