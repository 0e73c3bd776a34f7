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
    """Set the flags for a block, even in fp32, since cuDNN defaults to TF32. Under torch.compile, do nothing."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        yield
        return
    # Turning TF32 off would also keep cuDNN's BF16 RNNs off the tensor cores (ATen/cudnn/Descriptors.h).
    cudnn_tf32 = plan.tf32 or (all(mode.half for mode in plan.modes) and not all(mode.scaled for mode in plan.modes))
    # Set both the older allow_tf32 and the newer fp32_precision, because torch raises an error if they disagree.
    backends: Any = torch.backends
    older = {backends.cuda.matmul: plan.tf32, backends.cudnn: cudnn_tf32}
    newer = {backends.cuda.matmul: plan.tf32, backends.cudnn.conv: cudnn_tf32, backends.cudnn.rnn: cudnn_tf32}
    with ExitStack() as stack:
        for backend in newer:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        for backend, allowed in older.items():
            with suppress(RuntimeError):  # the user's own settings already disagree
                if backend.allow_tf32 != allowed:
                    stack.callback(setattr, backend, "allow_tf32", not allowed)
                    backend.allow_tf32 = allowed
        for backend, allowed in newer.items():
            backend.fp32_precision = "tf32" if allowed else "ieee"
        for switch in (switch for switch in _HALF_ACCUMULATION if getattr(backends.cuda.matmul, switch)):
            stack.callback(setattr, backends.cuda.matmul, switch, True)
            setattr(backends.cuda.matmul, switch, False)
        yield


def switch_for_this_backward_pass(plan: Plan, device: torch.device) -> None:
    """Set the flags until the running backward pass ends. A hook calls this when the user has called ``backward``."""
    stack = ExitStack()
    stack.enter_context(cuda_switches(plan, device))
    at_end_of_backward(stack.close)
