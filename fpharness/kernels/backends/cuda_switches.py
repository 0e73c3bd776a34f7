"""torch's switches for a GPU's products: TF32, and sums in half precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from fpharness.numerics.plans import Plan
from fpharness.torch_compat import at_end_of_backward

# With these, cuBLAS may form partial sums in half precision, and FP16 can overflow on a GPU alone.
_HALF_SUMS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


@contextmanager
def cuda_switches(plan: Plan, device: torch.device) -> Iterator[None]:
    """cuDNN uses TF32 unless it is told not to. Compiled code cannot set the switches, and takes them as they are."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        yield
        return
    # With TF32 off, torch forbids cuDNN's recurrent layers the tensor cores in BF16 too (ATen/cudnn/Descriptors.h).
    in_cudnn = plan.tf32 or (all(mode.half for mode in plan.modes) and not all(mode.scaled for mode in plan.modes))
    # torch has an older and a newer set of switches, and reading the older raises unless the two agree.
    backends: Any = torch.backends
    older = {backends.cuda.matmul: plan.tf32, backends.cudnn: in_cudnn}
    newer = {backends.cuda.matmul: plan.tf32, backends.cudnn.conv: in_cudnn, backends.cudnn.rnn: in_cudnn}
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
        for switch in (switch for switch in _HALF_SUMS if getattr(backends.cuda.matmul, switch)):
            stack.callback(setattr, backends.cuda.matmul, switch, True)
            setattr(backends.cuda.matmul, switch, False)
        yield


def switch_for_this_backward_pass(plan: Plan, device: torch.device) -> None:
    """For a hook in a backward pass that someone else has started."""
    stack = ExitStack()
    stack.enter_context(cuda_switches(plan, device))
    at_end_of_backward(stack.close)
