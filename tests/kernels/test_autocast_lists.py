"""Under amp, a CPU gives each operation the dtype that CUDA's autocast would. The lists come from torch's header."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fpharness import wrap

HEADER = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
CUDA_ONLY = {"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "_scaled_dot_product_flash_attention"}


def listed(name):
    body = re.search(rf"#define AT_FORALL_{name}\(_\)((?:.*\\\n)*.*)", HEADER)[1]
    return sorted(set(re.findall(r"\b_\((?:ADD_NS\()?(\w+)", body)) - CUDA_ONLY)


def arguments(name, t):
    """Return valid arguments for the operation. ``t(*shape)`` makes a floating-point tensor."""
    labels, signs = torch.tensor([0, 1, 2]), torch.tensor([1, -1, 1])
    convolution = lambda: (t(1, 2, 4), t(2, 2, 1), None, [1], [0], [1], False, [0], 1)  # noqa: E731
    cell = lambda gates: (t(3 * gates, 3), t(3 * gates, 3), t(3 * gates), t(3 * gates))  # noqa: E731
    if match := re.fullmatch(r"conv(?:_transpose)?(\d)d", name):
        return t(1, 2, *[4] * int(match[1])), t(2, 2, *[1] * int(match[1]))
    if "upsample" in name:
        rank = int(re.search(r"(\d)d", name)[1])
        return t(1, 2, *[4] * rank), [8] * rank, *([] if "nearest" in name else [False])
    special = {
        "_convolution": lambda: (*convolution(), False, False, True, True),
        "convolution": convolution,
        "conv_tbc": lambda: (t(4, 1, 2), t(1, 2, 2), t(2)),
        "prelu": lambda: (t(3, 3), t(3)),
        "addmv": lambda: (t(3), t(3, 3), t(3)),
        "addr": lambda: (t(3, 3), t(3), t(3)),
        "einsum": lambda: ("ij,jk->ik", [t(3, 3), t(3, 3)]),
        "mv": lambda: (t(3, 3), t(3)),
        "addbmm": lambda: (t(3, 3), t(2, 3, 3), t(2, 3, 3)),
        "bmm": lambda: (t(2, 3, 3), t(2, 3, 3)),
        "lstm_cell": lambda: (t(2, 3), [t(2, 3), t(2, 3)], *cell(4)),
        "gru_cell": lambda: (t(2, 3), t(2, 3), *cell(3)),
        "pow": lambda: (t(3, 3), 2),
        "native_layer_norm": lambda: (t(3, 3), [3], t(3), t(3), 1e-5),
        "group_norm": lambda: (t(3, 3), 1),
        "frobenius_norm": lambda: (t(3, 3), [0]),
        "poisson_nll_loss": lambda: (t(3, 3), t(3, 3), True, False, 1e-8, 1),
        "cosine_embedding_loss": lambda: (t(3, 3), t(3, 3), signs),
        "nll_loss2d": lambda: (t(1, 3, 1, 3), labels[None, None]),
        "multilabel_margin_loss": lambda: (t(3), labels),
        "renorm": lambda: (t(3, 3), 2, 0, 1),
        "bilinear": lambda: (t(2, 3), t(2, 3), t(2, 3, 3)),
        "cross": lambda: (t(3, 3), t(3, 3), 1),
        "grid_sampler": lambda: (t(1, 1, 2, 2), t(1, 2, 2, 2), 0, 0, False),
        "index_put": lambda: (t(3), [labels], t(3)),
        "tensordot": lambda: (t(3, 3), t(3, 3), [0], [0]),
        "scatter_add": lambda: (t(3), 0, labels, t(3)),
    }
    groups = {
        "baddbmm scaled_dot_product_attention": lambda: (t(2, 3, 3), t(2, 3, 3), t(2, 3, 3)),
        "chain_matmul linalg_multi_dot": lambda: ([t(3, 3), t(3, 3)],),
        "rnn_tanh_cell rnn_relu_cell": lambda: (t(2, 3), t(2, 3), *cell(1)),
        "layer_norm rms_norm": lambda: (t(3, 3), [3], t(3)),
        "nll_loss multi_margin_loss": lambda: (t(3, 3), labels),
        "softmax log_softmax cumprod cumsum logsumexp": lambda: (t(3, 3), 1),
        "dot vdot": lambda: (t(3), t(3)),
        "addmm margin_ranking_loss triplet_margin_loss addcdiv addcmul": lambda: (t(3, 3), t(3, 3), t(3, 3)),
        "matmul mm linalg_vecdot linear cosine_similarity hinge_embedding_loss kl_div l1_loss smooth_l1_loss "
        "huber_loss mse_loss soft_margin_loss binary_cross_entropy_with_logits dist cdist "
        "atan2": lambda: (t(3, 3), t(3, 3)),
    }
    special |= {each: make for names, make in groups.items() for each in names.split()}
    return special.get(name, lambda: (t(3, 3),))()


def types_under(mode, name, *dtypes):
    """Return the operation's result dtypes as an ATen operator, a function and a method.

    ``dtypes`` are those of its operands, in order. The last one is used for all remaining operands.
    """
    found = set()
    namespaces = [torch.ops.aten, torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch.Tensor]
    for function in (getattr(namespace, name) for namespace in namespaces if hasattr(namespace, name)):
        remaining = list(dtypes)
        given = arguments(name, lambda *shape, w=remaining: torch.rand(shape).to(w.pop(0) if w[1:] else w[0]))
        if name == "chain_matmul" and function is not torch.ops.aten.chain_matmul:
            function, given = torch.chain_matmul, given[0]
        with wrap(torch.nn.Linear(1, 1), mode).compute():
            result = function(*given)
        found.add((result[0] if isinstance(result, tuple) else result).dtype)
    return found


modes = pytest.mark.parametrize(("mode", "half"), [("amp", torch.float16), ("amp-bf16", torch.bfloat16)])
ON_FP32_LISTS = [*listed("FP32"), *listed("FP32_SET_OPT_DTYPE"), *listed("DIFFERENT_REDISPATCH_SIGNATURE")]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@modes
def test_operations_on_the_half_list_run_in_half(mode, half):
    found = {name: types_under(mode, name, torch.float32) for name in listed("LOWER_PRECISION_FP")}
    assert len(found) > 25 and found == {name: {half} for name in found}


@modes
def test_operations_on_the_fp32_lists_run_in_fp32(mode, half):
    found = {name: types_under(mode, name, half) for name in ON_FP32_LISTS}
    assert len(found) > 60 and found == {name: {torch.float32} for name in found}


@modes
def test_operations_on_the_promote_list_take_the_most_precise_dtype(mode, half):
    for dtypes, expected in (([half], half), ([half, torch.float32], torch.float32)):
        found = {name: types_under(mode, name, *dtypes) for name in listed("PROMOTE")}
        assert len(found) > 8 and found == {name: {expected} for name in found}


BUILT_ON_THE_LISTS = {
    "power": lambda x: x**2,
    "base": lambda x: 2**x,
    "reciprocal": lambda x: 1 / x,
    "square": torch.square,
    "norm": lambda x: x.norm(dim=1),
    "normalize": F.normalize,
    "softmin": lambda x: F.softmin(x, 1),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2),
    "attention weights": lambda x: torch.nn.MultiheadAttention(4, 2)(x[0, 0], x[0, 0], x[0, 0])[1],
}
ON_NO_LIST = {
    "mean": lambda x: x.mean(1),
    "pooling": lambda x: F.max_pool3d(F.avg_pool3d(x, 1), 2),
    "area": lambda x: F.interpolate(x, scale_factor=0.5, mode="area"),
    "reflection": lambda x: F.pad(x[0, 0], (1, 1), "reflect"),
    "trace": lambda x: x[0, 0, 0].trace(),
    "no half kernel": lambda x: F.rrelu(x, training=True),
    "a type asked for": lambda x: torch.linalg.vector_norm(x, dtype=x.dtype),
}


@pytest.mark.parametrize("name", BUILT_ON_THE_LISTS | ON_NO_LIST)
def test_functions_that_the_header_does_not_name(name):
    values = torch.rand(1, 2, 4, 4, 4).half().requires_grad_()
    with wrap(torch.nn.Linear(1, 1), "amp").compute():
        result = (BUILT_ON_THE_LISTS | ON_NO_LIST)[name](values)
    assert result.dtype == (torch.float32 if name in BUILT_ON_THE_LISTS else torch.float16)
    assert torch.autograd.grad(result.sum(), values)[0].shape == values.shape


def test_operations_without_a_half_cpu_kernel_still_run():
    values = torch.eye(4).half()
    with wrap(torch.nn.Linear(1, 1), "amp").compute():
        assert torch.fft.irfft(torch.fft.rfft(values)).tolist() == values.tolist()
        assert torch.fft.hfft2(values).isfinite().all()
        assert torch.linalg.inv(values).tolist() == values.tolist()
        assert torch.cat([values.bfloat16()] * 2).dtype == torch.bfloat16
        values[torch.tensor([0])] = values.sum(0)
        assert values[0].tolist() == [1] * 4


def test_a_block_that_turns_autocast_off_is_obeyed():
    with wrap(torch.nn.Linear(1, 1), "amp").compute(), torch.autocast("cpu", enabled=False):
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
        assert torch.eye(2).half().exp().dtype == torch.float16
