"""The only module that uses torch's private names.

Each name is looked up once. If this release of torch lacks one, it is replaced by a fallback, or by a function that
raises a clear error when called. So the features that do not need it keep working.
"""

import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from importlib import import_module
from inspect import unwrap
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fpharness.errors import RunError

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
missing: list[str] = []  # the names that this torch lacks


def _find(name: str, fallback: Any = None) -> Any:
    """Return the object for ``name``, which has the form ``module:attribute``."""
    module, _, attribute = name.partition(":")
    try:
        return attrgetter(attribute)(import_module(module))
    except (ImportError, AttributeError):
        missing.append(name)

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise RunError(f"This needs {module}.{attribute}, which torch {torch.__version__} lacks. Install torch 2.13.")

    return refuse if fallback is None else fallback


# The stack of function modes, on which we push our own TorchFunctionMode.
function_mode_count = _find("torch._C:_len_torch_function_stack", lambda: 0)
function_mode_at = _find("torch._C:_get_function_stack_at")
function_modes_enabled = _find("torch._C:_is_torch_function_mode_enabled", lambda: False)
push_function_mode = _find("torch.overrides:_push_mode")
pop_function_mode = _find("torch.overrides:_pop_mode")
without_function_modes = _find("torch._C:DisableTorchFunction", nullcontext)
with_function_modes = _find("torch._C:_EnableTorchFunction")
AUTOGRAD_ENGINE = torch.autograd, "_engine_run_backward"  # the function that starts a backward pass, to be patched
COMPILED_FUNCTIONS = "torch._functorch"  # the package in which torch.compile defines its autograd functions
OPERATOR_HOMES = _find("torch:_VF"), _find("torch._C:_nn")

# Dispatch modes, which see each operator below autograd.
_DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
dispatch_mode_count = _find("torch._C:_len_torch_dispatch_stack", lambda: 0)
dispatch_mode_at = _find("torch._C:_get_dispatch_stack_at")
push_dispatch_mode = _find("torch._C:_push_on_torch_dispatch_stack")
pop_dispatch_mode = _find("torch._C:_pop_torch_dispatch_stack")

# Transforms such as vmap and forward-mode differentiation.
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
    """Return True if another tensor uses the same storage.

    This avoids ``untyped_storage()``, whose extra reference would stop autograd from accumulating in place.
    """
    return _storage_use_count(_storage_address(tensor)) > 1


def stored_values(tensor: Tensor) -> int:
    return tensor._nnz() if tensor.is_sparse or tensor.is_sparse_csr else tensor.numel()


def version_of(tensor: Tensor) -> int:
    """Return the tensor's version counter, which grows with each in-place write that autograd sees."""
    return 0 if tensor.is_inference() else tensor._version


# Inside a backward pass.
at_end_of_backward = _find("torch.autograd:Variable._execution_engine.queue_callback")
_current_node = _find("torch._C:_current_autograd_node")
_will_execute = _find("torch._C:_will_engine_execute_node")
current_backward_id = _find("torch._C:_current_graph_task_id")
_next_node_number = _find("torch._C._autograd:_get_sequence_nr")


def current_node_number() -> int:
    """Return the sequence number of the running autograd node, or -2 outside a backward pass."""
    return -2 if (node := _current_node()) is None else node._sequence_nr()


def latest_node_number() -> int:
    """Return the sequence number of the last autograd node that this thread created."""
    return _next_node_number() - 1


def is_accumulating() -> bool:
    """Return True if a parameter's hook is running under ``backward``, and False under ``autograd.grad``."""
    node = _current_node()
    try:
        return _will_execute(node)
    except RuntimeError:
        return False


def gradient_hooks(param: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the hooks that run before the gradient is accumulated, and those that run after, each in call order."""
    return param._backward_hooks or {}, param._post_accumulate_grad_hooks or {}


def in_compiled_function() -> bool:
    """Return True inside a function that ``torch.compile`` has wrapped, even if it has fallen back to eager code."""
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any(code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename for code in callers)


def function_of(node: Any) -> type:
    """Return the autograd function whose backward pass this node runs."""
    return node._forward_cls


def checkpoint_frame() -> Any:
    """Return the class that holds the function which a non-reentrant checkpoint will recompute."""
    return _find("torch.utils.checkpoint:_CheckpointFrame")


# Modules.
def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def has_backward_hooks(modules: Iterable[nn.Module]) -> bool:
    global_hooks = nn.modules.module._global_backward_hooks or nn.modules.module._global_backward_pre_hooks
    return bool(global_hooks) or any(module._backward_hooks or module._backward_pre_hooks for module in modules)


def forward_pre_hooks(module: nn.Module) -> Iterable[Any]:
    return module._forward_pre_hooks.values()


# Operators on many tensors in one launch, and the INT8, FP8 and oneDNN matmuls.
foreach_copy_ = _find("torch:_foreach_copy_")
foreach_mul_ = _find("torch:_foreach_mul_")
foreach_norm = _find("torch:_foreach_norm")
int8_matmul = _find("torch:_int_mm")
scaled_matmul = _find("torch:_scaled_mm")
onednn_linear: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)

# Helpers for torch.compile. The public functions in torch.compiler import the compiler, which takes over a second. The
# helpers below avoid that import, since nothing can be compiled until other code has imported the compiler.
_disable_at_first_call = _find("torch:_disable_dynamo", torch.compiler.disable)
_set_strategy = _find("torch._C._dynamo:eval_frame.set_code_exec_strategy", lambda code, strategy: None)
_strategy = _find("torch._C._dynamo:eval_frame._FrameExecStrategy", lambda *actions: None)
_SKIP = _find("torch._C._dynamo:eval_frame._FrameAction.SKIP")


def traced_only_inline(function: Function) -> Function:
    """Let the compiler inline ``function`` into a caller, but never compile it as a frame of its own.

    Otherwise, after a graph break, the compiler would compile ``__torch_function__`` alone, and reuse one call's code
    for a different call.
    """
    _set_strategy(function.__code__, _strategy(_SKIP, _SKIP))
    return function


def _compiler_is_loaded() -> bool:
    return torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules


def uncompiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """Keep the compiler out of ``function``, as ``torch.compiler.disable`` does."""
    disabled = _disable_at_first_call(function)

    @wraps(function)
    @traced_only_inline
    def call(*args: Any, **kwargs: Any) -> Result:
        return (disabled if _compiler_is_loaded() else function)(*args, **kwargs)

    return call


def running_eagerly() -> AbstractContextManager[Any]:
    """Make compiled code run eagerly for a block."""
    return torch.compiler.set_stance("force_eager") if _compiler_is_loaded() else nullcontext()


class Optimizer(torch.optim.Optimizer):
    """The base class of our optimizers. It is torch's own, except that its methods do not import the compiler."""

    add_param_group = uncompiled(unwrap(torch.optim.Optimizer.add_param_group))
    zero_grad = uncompiled(unwrap(torch.optim.Optimizer.zero_grad))
    state_dict = uncompiled(unwrap(torch.optim.Optimizer.state_dict))
    load_state_dict = uncompiled(unwrap(torch.optim.Optimizer.load_state_dict))


class DispatchMode(_DispatchMode):
    """A ``TorchDispatchMode`` that does not import the compiler.

    A subclass must decorate its ``__torch_dispatch__`` with ``uncompiled``.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def constant_when_compiled(function: Function) -> Function:
    """Make the compiler call ``function`` once, while it traces, as ``torch.compiler.assume_constant_result`` does."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def settings_for_precision_casts() -> list[tuple[Any, str, Any]]:
    """Return the (owner, attribute, value) settings that stop Inductor from removing a cast to half and back."""
    config = import_module("torch._inductor.config")
    settings: list[tuple[Any, str, Any]] = [(config, "emulate_precision_casts", True)]
    if torch.__version__ < "2.13":  # in these versions, two more optimizations remove the cast
        kernel = _find("torch._inductor.codegen.cpp:CppKernel")
        settings += [(config, "pattern_matcher", False), (kernel, "cache_dtype_convert", lambda *arguments: None)]
    return settings
