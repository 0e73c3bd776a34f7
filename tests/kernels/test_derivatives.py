"""Second derivatives, batched gradients and empty batches, in each kind of mode, with and without the CPU kernels."""

import pytest
import torch
from golden_model import error
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from fpharness.kernels.cpu import availability
from fpharness.kernels.dispatch.computing import computing_in
from fpharness.kernels.matmul import linear
from fpharness.kernels.ops.embedding import look_up
from fpharness.kernels.ops.norm import layer_norm
from fpharness.numerics.formats import BFLOAT16, E4M3, FLOAT32
from fpharness.numerics.modes import MODES, Mode
from fpharness.numerics.roles import Roles

CPU = torch.device("cpu")
TOLERANCES = {"amp": 0.01, "amp-bf16": 0.03, "fp8": 0.15, "mxfp8": 0.15, "int8": 0.05, "nvfp4": 0.6}
in_each_mode = pytest.mark.parametrize("mode", TOLERANCES)


class Stepped(nn.Module):
    """Calls an LSTM one step at a time, as a decoder does."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 32)

    def forward(self, steps):
        state, outputs = None, []
        for step in steps:
            output, state = self.lstm(step[None], state)
            outputs.append(output)
        return torch.cat(outputs)


class Cell(nn.LSTMCell):
    def forward(self, steps):
        return super().forward(steps[1], super().forward(steps[0]))[0]


LAYERS = {
    "linear": lambda: nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)),
    "stepped": Stepped,
    "cell": lambda: Cell(32, 32),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]()


@pytest.fixture(params=["kernels", "references"], autouse=True)
def _with_and_without_kernels(request, monkeypatch):
    if request.param == "references":
        monkeypatch.setattr(availability, "available", lambda: False)


def in_mode(mode, layer, inputs):
    with computing_in(MODES[mode], CPU):
        return layer(inputs)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).float()


@in_each_mode
def test_first_and_second_derivatives_match_fp32(layer, mode):
    inputs, weights = torch.randn(6, 16, 32, requires_grad=True), list(layer.parameters())

    def derivatives(mode):
        first = torch.autograd.grad(in_mode(mode, layer, inputs).square().sum(), [inputs, *weights], create_graph=True)
        return flat(first).detach(), flat(torch.autograd.grad(first[0].square().sum(), weights))

    assert max(map(error, derivatives(mode), derivatives("fp32"))) < TOLERANCES[mode]


@in_each_mode
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("batching", ["is_grads_batched", "vmap"])
def test_a_batch_of_upstream_gradients(layer, mode, batching):
    inputs = torch.randn(2, 16, 32, requires_grad=True)
    outputs, wanted = in_mode(mode, layer, inputs), [inputs, *layer.parameters()]
    batch = torch.randn(2, *outputs.shape).to(outputs.dtype)
    if batching == "vmap":
        found = torch.vmap(lambda grad_outputs: torch.autograd.grad(outputs, wanted, grad_outputs))(batch)
    else:
        found = torch.autograd.grad(outputs, wanted, batch, is_grads_batched=True)
    expected = torch.autograd.grad(layer(inputs), wanted, batch.float(), is_grads_batched=True)
    assert error(flat(found), flat(expected)) < TOLERANCES[mode]


@in_each_mode
def test_autograds_zero_tensor_gives_gradients_of_zero(layer, mode):
    inputs = torch.randn(2, 16, 32, requires_grad=True)
    outputs = in_mode(mode, layer, inputs)
    zeros = torch._efficientzerotensor(outputs.shape, dtype=outputs.dtype)
    assert not flat(torch.autograd.grad(outputs, [inputs, *layer.parameters()], zeros)).any()


@in_each_mode
def test_an_empty_batch_gives_gradients_of_zero(layer, mode):
    inputs = torch.randn(2, 0, 32, requires_grad=True)
    outputs = in_mode(mode, layer, inputs)
    assert outputs.shape == layer(inputs).shape
    for create_graph in (True, False):
        found = torch.autograd.grad(outputs.sum(), [inputs, *layer.parameters()], create_graph=create_graph)
        assert not flat(found).any()


@in_each_mode
@pytest.mark.parametrize(("depth", "width"), [(0, 4), (4, 0)])
def test_a_linear_layer_without_inputs_or_without_outputs(mode, depth, width):
    operands = [torch.ones(shape, requires_grad=True) for shape in ((2, 3, depth), (width, depth), (width,))]
    outputs = linear(*operands, MODES[mode])
    assert torch.equal(outputs.float(), torch.ones(2, 3, width))
    assert flat(torch.autograd.grad(outputs.sum(), operands)).tolist() == [0] * 6 * depth + [6] * width


@pytest.mark.parametrize("mode", ["amp", "int8"])
def test_second_derivatives_of_a_bidirectional_lstm_ignore_padding(mode):
    layer, inputs = nn.LSTM(8, 8, 2, bidirectional=True), torch.randn(5, 3, 8, requires_grad=True)

    def derivatives(mode):
        outputs, (_, cell) = in_mode(mode, layer, pack_padded_sequence(inputs, [5, 3, 1]))
        (first,) = torch.autograd.grad(outputs.data.square().sum() + cell.sum(), inputs, create_graph=True)
        return first.detach(), flat(torch.autograd.grad(first.square().sum(), list(layer.parameters())))

    assert max(map(error, derivatives(mode), derivatives("fp32"))) < TOLERANCES[mode]


@pytest.mark.parametrize(("count", "width"), [(0, 4), (3, 0)])
def test_an_empty_embedding_lookup_has_a_zero_gradient(count, width):
    table = torch.ones(5, width, dtype=torch.float16, requires_grad=True)
    rows = look_up(torch.zeros(2, count, dtype=torch.long), table)
    assert rows.shape == (2, count, width)
    assert torch.equal(torch.autograd.grad(rows.sum(), table)[0], torch.zeros_like(table))


@in_each_mode
def test_an_lstm_refuses_a_sequence_of_no_steps_as_torchs_does(mode):
    with pytest.raises(RuntimeError, match="sequence"):
        in_mode(mode, nn.LSTM(4, 4), torch.randn(0, 2, 4))


@pytest.mark.skipif(not availability.available(), reason="torch's own norm fails here")
def test_the_norms_second_derivative_takes_autograds_zero_tensor(monkeypatch):
    monkeypatch.setattr(availability, "available", lambda: True)
    operands = [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (4,), (4,))]
    zeros = torch._efficientzerotensor((3, 4))
    first = torch.autograd.grad(layer_norm(*operands, 1e-5), operands, zeros, create_graph=True)
    assert not flat(torch.autograd.grad(flat(first).sum(), operands, materialize_grads=True)).any()


def test_a_format_without_scales_has_a_second_derivative():
    inputs, weight = torch.ones(1, 2, requires_grad=True), torch.full((3, 2), 1.5, requires_grad=True)
    outputs = linear(inputs, weight, None, Mode("unscaled", FLOAT32, BFLOAT16, Roles(E4M3, E4M3, E4M3)))
    (gradient,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    assert gradient.tolist() == [[4.5, 4.5]]
    assert torch.equal(torch.autograd.grad(gradient.sum(), weight)[0], torch.ones(3, 2))
