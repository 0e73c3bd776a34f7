"""Every private name of torch's that we use.

Each is looked up here, once. One that a release of torch lacks gets a fallback or, when it is called, a clear error, so
that whatever does not need it goes on working.
"""

import traceback
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.errors import RunError

missing: list[str] = []  # the names that this torch lacks


def _find(name: str, fallback: Any = None) -> Any:
    """``name`` is a module, a colon and an attribute."""
    module, _, attribute = name.partition(":")
    try:
        return attrgetter(attribute)(import_module(module))
    except (ImportError, AttributeError):
        missing.append(name)

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise RunError(f"This needs {module}.{attribute}, which torch {torch.__version__} lacks. Install torch 2.13.")

    return refuse if fallback is None else fallback


# Function modes, on whose stack the scope lives.
function_mode_count = _find("torch._C:_len_torch_function_stack", lambda: 0)
function_mode_at = _find("torch._C:_get_function_stack_at")
function_modes_enabled = _find("torch._C:_is_torch_function_mode_enabled", lambda: False)
push_function_mode = _find("torch.overrides:_push_mode")
pop_function_mode = _find("torch.overrides:_pop_mode")
without_function_modes = _find("torch._C:DisableTorchFunction", nullcontext)
with_function_modes = _find("torch._C:_EnableTorchFunction")
AUTOGRAD_ENGINE = torch.autograd, "_engine_run_backward"  # the owner and the name of what starts a backward pass
COMPILED_FUNCTIONS = "torch._functorch"  # the package of the autograd functions that torch.compile makes
OPERATOR_HOMES = _find("torch:_VF"), _find("torch._C:_nn")

# Dispatch modes, which see each operator below autograd.
TorchDispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
dispatch_mode_count = _find("torch._C:_len_torch_dispatch_stack", lambda: 0)
dispatch_mode_at = _find("torch._C:_get_dispatch_stack_at")
push_dispatch_mode = _find("torch._C:_push_on_torch_dispatch_stack")
pop_dispatch_mode = _find("torch._C:_pop_torch_dispatch_stack")

# Whether torch is following the arithmetic for a purpose of its own.
functorch_is_active = _find("torch._C:_are_functorch_transforms_active", lambda: False)
is_batched_by_vmap = _find("torch._C._functorch:is_batchedtensor", lambda tensor: False)
is_batched_by_autograd = _find("torch._C._functorch:is_legacy_batchedtensor", lambda tensor: False)


def forward_ad_is_active() -> bool:
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


# A tensor's memory. The CPU kernels are off if any name is missing.
has_storage = _find("torch._C:_has_storage", lambda tensor: False)
is_view = _find("torch:Tensor._is_view")
is_zero_tensor = _find("torch:Tensor._is_zerotensor")
_storage_address = _find("torch._C:_storage_address")
_storage_use_count = _find("torch._C:_storage_Use_Count")
LIBRARY_PATH = torch._C.__file__


def shares_its_storage(tensor: Tensor) -> bool:
    """Unlike ``untyped_storage()``, this does not itself keep autograd from adding gradients to the tensor in place."""
    return _storage_use_count(_storage_address(tensor)) > 1


def stored_values(tensor: Tensor) -> int:
    """Return the number of its elements, without the implicit zeros of a sparse tensor."""
    return tensor._nnz() if tensor.is_sparse or tensor.is_sparse_csr else tensor.numel()


def version_of(tensor: Tensor) -> int:
    """It grows with each write that autograd sees."""
    return 0 if tensor.is_inference() else tensor._version


# Inside a backward pass.
at_end_of_backward = _find("torch.autograd:Variable._execution_engine.queue_callback")
_current_node = _find("torch._C:_current_autograd_node")
_will_execute = _find("torch._C:_will_engine_execute_node")
current_backward_id = _find("torch._C:_current_graph_task_id")
_next_node_number = _find("torch._C._autograd:_get_sequence_nr")


def current_node_number() -> int:
    """Return the number of the autograd node that is running, or -2 outside a backward pass."""
    return -2 if (node := _current_node()) is None else node._sequence_nr()


def latest_node_number() -> int:
    """Return the number of the last autograd node that this thread made."""
    return _next_node_number() - 1


def is_accumulating() -> bool:
    """In a parameter's hook: whether this is ``backward``, and not ``autograd.grad``, which leaves ``grad`` alone."""
    node = _current_node()
    try:
        return _will_execute(node)
    except RuntimeError:
        return False


def gradient_hooks(param: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those before its gradient is accumulated, and those after, each in the order in which they are called."""
    return param._backward_hooks or {}, param._post_accumulate_grad_hooks or {}


def in_block_that_restores_dispatch_keys() -> bool:
    """Whether we are under inference mode or beneath a compiled function, even one that runs eagerly."""
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    compiled = any(code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename for code in callers)
    return compiled or torch.is_inference_mode_enabled()


def function_of(node: Any) -> type:
    """Return the autograd function whose backward pass this node runs."""
    return node._forward_cls


def checkpoint_frame() -> Any:
    """The class that holds what a non-reentrant checkpoint will repeat."""
    return _find("torch.utils.checkpoint:_CheckpointFrame")


# Modules.
def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Where ``module.weight`` is looked up."""
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def has_backward_hooks(modules: Iterable[nn.Module]) -> bool:
    everywhere = nn.modules.module._global_backward_hooks or nn.modules.module._global_backward_pre_hooks
    return bool(everywhere) or any(module._backward_hooks or module._backward_pre_hooks for module in modules)


def forward_pre_hooks(module: nn.Module) -> Iterable[Any]:
    return module._forward_pre_hooks.values()


# Many tensors in one launch, and a GPU's narrow products.
foreach_copy_ = _find("torch:_foreach_copy_")
foreach_mul_ = _find("torch:_foreach_mul_")
foreach_norm = _find("torch:_foreach_norm")
int8_matmul = _find("torch:_int_mm")
scaled_matmul = _find("torch:_scaled_mm")
onednn_linear: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)

# torch.compile. Its public decorators would import the compiler, and cost every command a second or two.
_set_strategy = _find("torch._C._dynamo:eval_frame.set_code_exec_strategy", lambda code, strategy: None)
_strategy = _find("torch._C._dynamo:eval_frame._FrameExecStrategy", lambda *actions: None)
_SKIP = _find("torch._C._dynamo:eval_frame._FrameAction.SKIP")


def never_compile_alone(function: Callable[..., Any]) -> None:
    _set_strategy(function.__code__, _strategy(_SKIP, _SKIP))


def mark_as_constant(function: Callable[..., Any]) -> None:
    """As ``torch.compiler.assume_constant_result`` does."""
    vars(function)["_dynamo_marked_constant"] = True


def settings_for_precision_casts() -> list[tuple[Any, str, Any]]:
    """Return what to assign, as owners, names and values, so that Inductor keeps a cast to half and back."""
    config = import_module("torch._inductor.config")
    settings: list[tuple[Any, str, Any]] = [(config, "emulate_precision_casts", True)]
    if torch.__version__ < "2.13":  # two optimisations still drop it
        kernel = _find("torch._inductor.codegen.cpp:CppKernel")
        settings += [(config, "pattern_matcher", False), (kernel, "cache_dtype_convert", lambda *arguments: None)]
    return settings
