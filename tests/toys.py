"""Small models whose gradients are known exactly."""

import torch
from torch import nn

from fpharness.translation.search.search import beam_search

CPU_MODES = ["fp32", "fp16", "amp", "bf16", "amp-bf16", "fp16-lean", "fp16-pure", "bf16-lean"]
MAIN_MODES = ["fp32", "fp16", "amp"]


class Dot(nn.Module):
    """w . x, whose gradient is x."""

    def __init__(self, *weights):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(weights or (1.0, 1.0)))

    def forward(self, *values):
        return nn.functional.linear(torch.tensor([values]).to(self.w), self.w[None])[0, 0]


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))


def batch(seed=0, size=16):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :1] * inputs[:, 1:2] + inputs[:, 2:3]


def mse(model, seed=0):
    inputs, targets = batch(seed)
    param = next(model.parameters())
    inputs = inputs.to(param.device, torch.promote_types(param.dtype, torch.float32))
    return (model(inputs) - targets.to(param.device)).square().mean()


def flat(params):
    return torch.cat([param.detach().flatten().double() for param in params])


def sgd(wrapper, lr=1.0, **options):
    return torch.optim.SGD(wrapper.parameters(), lr=lr, **options)


def best_ids(model, source, settings, vocabulary):
    return [best.ids for (best,) in beam_search(model, source, settings, vocabulary, 1)]
