"""Each operator and module in torch's own test tables agrees with FP32, forward and backward, inside a wrapped model.

``test_torch_tables.py`` runs a seeded sample of both tables, and ``scripts/check-operators`` runs all of them.
"""

import copy
import os
import random

import pytest
import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

import fpharness

WHOLE = bool(os.environ.get("FPHARNESS_WHOLE_TABLES"))
SAMPLES = 8 if WHOLE else 2  # how many sample inputs to try for each operator
HALF = {"fp16": torch.float16, "bf16": torch.bfloat16, "amp": torch.float16, "mxfp8": torch.bfloat16}
TOLERANCE = {"fp16": 0.01, "bf16": 0.06, "amp": 0.01, "mxfp8": 0.25}
# For these, only the shapes are compared. Random draws depend on the dtype, and rounding changes a matrix's rank.
UNPREDICTABLE = ("dropout", "rrelu", "normal", "_lowrank", "pinv_singular")
# With a negative order, the powers inside normalize really overflow FP16. A run would see that, and skip the step.
OVERFLOWING = {("nn_functional_normalize", "fp16")}


def chosen(table, share):
    return table if WHOLE else random.Random(0).sample(table, round(share * len(table)))


def is_fp32(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def representable(value):
    """Round to a value that both FP16 and BF16 can hold, so that the FP32 reference gets exactly the same inputs."""
    if not is_fp32(value) or value.layout != torch.strided:
        return value
    return value.detach().bfloat16().half().float().requires_grad_(value.requires_grad)


class Calling(nn.Module):
    """Calls a function with its operands presented as a model would hold them: as activations, weights and buffers.

    The first ``activations`` operands that need a gradient are half-precision activations, and the others are weights.
    If ``activations`` is -1, the first operand is an FP32 activation.
    """

    def __init__(self, function, arguments):
        super().__init__()
        self.function, self.arguments, self.half_type, self.activations = function, arguments, None, 0
        self.unused = nn.Parameter(torch.zeros(1))
        trainable = [leaf for leaf in tree_leaves(arguments) if is_fp32(leaf) and leaf.requires_grad]
        self.places = {id(leaf): place for place, leaf in enumerate(trainable)}
        self.weights = nn.ParameterList(leaf.detach().clone() for leaf in trainable)

    def operand(self, leaf):
        if (place := self.places.get(id(leaf))) is None:
            return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
        if self.activations < 0 and place == 0:  # an FP32 activation, like a model's input
            return self.weights[place].float() * 1
        return self.weights[place].to(self.half_type) * 1 if place < self.activations else self.weights[place]

    def forward(self):
        args, kwargs = tree_map(self.operand, self.arguments)
        return self.function(*args, **kwargs)


def outputs_and_gradients(model, call):
    torch.manual_seed(0)
    outputs = [leaf for leaf in tree_leaves(call(model)) if isinstance(leaf, torch.Tensor)]
    outputs = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in outputs]
    outputs = [each.to_dense().float() for each in outputs]
    generator = torch.Generator().manual_seed(0)
    terms = [(each * torch.rand(each.shape, generator=generator)).sum() for each in outputs if each.requires_grad]
    params = [param for param in model.parameters() if param.requires_grad]
    gradients = torch.autograd.grad(sum(terms), params, materialize_grads=True) if terms and params else ()
    return [*(each.detach() for each in outputs), *(each.to_dense().float() for each in gradients)]


def assert_agree(name, mode, found, expected, largest, steps=1):
    assert [each.shape for each in found] == [each.shape for each in expected]
    if name.lower().rstrip("123d").endswith(UNPREDICTABLE) or any((each.abs() > largest).any() for each in expected):
        return
    for ours, theirs in zip(found, expected, strict=True):
        known = theirs.isfinite() & (ours.isfinite() if (name, mode) in OVERFLOWING else True)
        tolerance = steps * TOLERANCE[mode] * (theirs[known].norm() + known.sum().sqrt())
        assert (ours - theirs)[known].norm() <= tolerance


def reference_of(model, call):
    """Return the FP32 results, or None if torch itself rejects these inputs, as it may once they are rounded."""
    try:
        return outputs_and_gradients(model, call)
    except (RuntimeError, ValueError):
        return None


def spread(samples):
    return random.Random(0).sample(samples := list(samples), min(SAMPLES, len(samples)))


OPERATORS = [op for op in op_db if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", chosen(OPERATORS, 0.25), ids=lambda op: op.formatted_name)
def test_operator(op):
    for sample in spread(op.sample_inputs("cpu", torch.float32, requires_grad=True)):
        arguments = tree_map(representable, ((sample.input, *sample.args), sample.kwargs))
        if (expected := reference_of(Calling(op.op, arguments), nn.Module.__call__)) is None:
            continue
        for mode, half in HALF.items():
            for activations in (-1, 0, 1, 99):
                model = Calling(op.op, arguments)
                model.half_type, model.activations = half, activations
                fpharness.wrap(model, mode)
                try:
                    found = outputs_and_gradients(model, nn.Module.__call__)
                    assert_agree(op.formatted_name, mode, found, expected, torch.finfo(half).max / 4)
                except Exception as error:
                    error.add_note(f"In {mode}, with {activations} activations, on {sample.summary()}")
                    raise


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("info", chosen(module_db, 0.25), ids=lambda info: info.formatted_name)
def test_module(info):
    for sample in spread(info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=True)):
        if sample.forward_input is None:
            continue
        layer = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        arguments = tree_map(representable, (sample.forward_input.args, sample.forward_input.kwargs))
        plain = Calling(layer, arguments)
        if (expected := reference_of(plain, nn.Module.__call__)) is None:  # this first call also builds a lazy layer
            continue
        for param in layer.parameters():
            param.data = representable(param.data)
        expected = reference_of(plain, nn.Module.__call__)
        for mode, half in HALF.items():
            for activations in (-1, 1, 99):
                model = Calling(copy.deepcopy(layer), arguments)
                model.half_type, model.activations = half, activations
                fpharness.wrap(model, mode)
                try:
                    found = outputs_and_gradients(model, nn.Module.__call__)
                    steps = 2 if "Transformer" in info.name or "Attention" in info.name else 1  # errors compound
                    assert_agree(info.name, mode, found, expected, torch.finfo(half).max / 4, steps)
                except Exception as error:
                    error.add_note(f"In {mode}, with {activations} activations, on {sample.desc}")
                    raise
