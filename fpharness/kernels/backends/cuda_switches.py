"""Sets torch's global CUDA flags to match a plan: TF32, and accumulation in half precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from fpharness.numerics.plans import Plan
from fpharness.torch_compat import at_end_of_backward

# These let cuBLAS accumulate in half precision, which could overflow FP16 where a CPU would not. We turn them off.
_HALF_ACCUMULATION = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


@contextmanager
def cuda_switches(plan: Plan, device: torch.device) -> Iterator[None]:
    """Set the flags for a block. Under ``torch.compile``, do nothing.

    Even the fp32 mode needs this, because cuDNN uses TF32 by default.
    """
    if device.type != "cuda" or torch.compiler.is_compiling():
        yield
        return
    # Leave cuDNN's TF32 on if every mode is half precision and at least one is BF16. With it off, cuDNN's BF16 RNNs
    # would not use the tensor cores (ATen/cudnn/Descriptors.h).
    cudnn_tf32 = plan.tf32 or (all(mode.half for mode in plan.modes) and not all(mode.scaled for mode in plan.modes))
    # torch has older flags and a newer fp32_precision. Its getters raise an error if they disagree, so we set both.
    backends: Any = torch.backends
    matmuls, cudnn_layers = (backends.cuda.matmul, backends.mkldnn.matmul), (backends.cudnn.conv, backends.cudnn.rnn)
    with ExitStack() as stack:
        for backend in (*matmuls, *cudnn_layers):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        for backend in matmuls:
            backend.fp32_precision = "ieee"  # this agrees with any older flag, so the getter below cannot raise
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        backends.cuda.matmul.allow_tf32 = plan.tf32
        with suppress(RuntimeError):  # the user's own settings already disagree
            if backends.cudnn.allow_tf32 != cudnn_tf32:
                stack.callback(setattr, backends.cudnn, "allow_tf32", not cudnn_tf32)
                backends.cudnn.allow_tf32 = cudnn_tf32
        for backend in cudnn_layers:
            backend.fp32_precision = "tf32" if cudnn_tf32 else "ieee"
        for switch in (switch for switch in _HALF_ACCUMULATION if getattr(backends.cuda.matmul, switch)):
            stack.callback(setattr, backends.cuda.matmul, switch, True)
            setattr(backends.cuda.matmul, switch, False)
        yield


def switch_for_this_backward_pass(plan: Plan, device: torch.device) -> None:
    """Set the flags until the running backward pass ends. A hook calls this when the user has called ``backward``."""
    stack = ExitStack()
    stack.enter_context(cuda_switches(plan, device))
    at_end_of_backward(stack.close)
