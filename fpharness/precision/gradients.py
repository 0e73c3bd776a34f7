"""Accumulating the micro-batches of one update in ``grad``, where the user's loop can also read, change or clear them.

``scale_loss`` puts a hook on the scaled loss, so we know when its backward pass starts, whoever runs it. That hook
decides when the gradients will be unscaled, as ``grad_hooks.py`` describes. ``take`` hands them to the update.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fpharness.numerics.formats import FLOAT32
from fpharness.numerics.tensors import HALF_TYPES, non_finite, stored, upcast
from fpharness.precision.custom_functions import GradWatch, custom_nodes
from fpharness.precision.evaluation import Evaluation, MicroBatch, add_gradients
from fpharness.precision.grad_hooks import BackwardPass, Clipping, GradHook, hook_for, hooks_on, rescale, unscale
from fpharness.precision.ranks import DDPReduction, Gradients, ProcessLayout, Ranks
from fpharness.precision.skips import SkipRecord
from fpharness.torch_compat import has_backward_hooks, without_function_modes


def graph_nodes(loss: Tensor) -> Iterator[Any]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:  # the list grows as we go
        yield node
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


class Accumulator:
    """Keeps track of the update in progress: its micro-batches, and the gradients that they have left in ``grad``.

    ``exposed`` is True for a user's loop, which may read those gradients or train parameters outside the model.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        layout: ProcessLayout,
        ddp: DDPReduction | None,
        skips: SkipRecord,
        clipping: Clipping,
        exposed: bool,
    ) -> None:
        self._modules, self._layout, self._ddp = modules, layout, ddp
        self._skips, self._clipping, self._exposed = skips, clipping, exposed
        self.ranks, self._connected = Ranks(), False  # the ranks connect at the first update
        self.hooks: dict[str, GradHook] = {}
        self.optimized: set[Tensor] = set()  # the parameters that some optimizer holds
        self._batches: list[MicroBatch] = []
        self._filled: dict[GradHook, int] = {}  # for each hook that got a gradient, its reset count at that time
        self._by_loss: dict[str, Gradients] = {}  # under a balancer, the gradients of each named loss
        self._by_loss_scale = 1.0
        self._discarded_norms: Gradients = {}  # the gradient norms of the last update that the user cleared
        self._hooked_inputs: set[GradHook] = set()  # the hooks on non-parameters, which last for only one update

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the hooks and the update in progress out of a copy."""
        return Accumulator, (self._modules, self._layout, self._ddp, self._skips, self._clipping, self._exposed)

    @property
    def _in_progress(self) -> bool:
        return any(batch.backpropagated for batch in self._batches)

    def add_parameter(self, name: str, param: Tensor, in_model: bool) -> None:
        if not (param.is_floating_point() or param.is_complex()) or param.is_inference():
            return
        pipeline, had_hook = self._layout.is_pipeline, GradHook.find(param) is not None
        hook = self.hooks[name] = hook_for(param)
        hook.owners.add(self)
        hook.pipeline_scaler = self._skips.scaler if pipeline else None
        if in_model:
            hook.needs_scale = self._skips.scaled
            hook.clear()
        elif not had_hook and param.grad is not None and (self._in_progress or pipeline):
            hook.scale = self._skips.scaler.scale  # it had no hook in the backward pass, so grad is still scaled
            hook.remember_grad()

    def follow_scaler(self, params: Iterable[Tensor]) -> None:
        """Tell the hooks of the model's parameters which scaler is in use. A switch of modes can change that."""
        for hook in hooks_on(params):
            hook.needs_scale = self._skips.scaled
            hook.pipeline_scaler = self._skips.scaler if self._layout.is_pipeline else None

    def release(self) -> None:
        self.clear()
        for hook in self.hooks.values():
            hook.release(self)
        self.hooks = {}

    def clear(self) -> None:
        for hook in self.hooks.values():
            hook.clear()
        for hook in self._hooked_inputs:
            if not hook.owners:
                hook.release(self)
        self._batches, self._filled, self._by_loss, self._hooked_inputs, self._discarded_norms = [], {}, {}, set(), {}

    def scale_loss(self, loss: Tensor, batch: MicroBatch | None, user_sees_grad: bool) -> Tensor:
        """Return ``loss`` times the scale. Set ``user_sees_grad`` if user code may run before the update."""
        if self._ddp is not None:
            self._ddp.note_backward()
        scale = self._skips.scaler.scale
        scaling = self._skips.scaled or scale != 1  # the user can assign a scale in any mode
        graph = list(graph_nodes(loss)) if self._exposed and scaling and not self._layout.sharded else []
        scaled = loss * scale
        if scaled.requires_grad:
            # Count the pass when backward starts and not now, because the user may call zero_grad in between.
            user_sees_grad = user_sees_grad and self._exposed
            scaled.register_hook(partial(self._start_pass, scale if scaling else None, batch, graph, user_sees_grad))
        if batch is not None:
            self._batches.append(batch)
        return scaled

    def _start_pass(
        self, scale: float | None, batch: MicroBatch | None, graph: list[Any], user_sees_grad: bool, _: Tensor
    ) -> None:
        with without_function_modes():
            self._check_user_changes()
            if not self._in_progress:
                self._skips.history.forget_update()
            if batch is not None:
                batch.backpropagated = True
            own = [hook for hook in self.hooks.values() if hook.param.requires_grad]
            outside = self._hook_outside_tensors(graph, own)
            hooks = own + outside
            for hook in hooks:
                hook.reset_if_cleared()

            watches = [GradWatch(node, hooks) for node in custom_nodes(graph)]
            stays_scaled, unscale_at_end = False, []
            if scale is not None and (self._layout.sharded or not self._user_sees_during_pass(hooks)):
                stays_scaled, unscale_at_end = True, hooks if user_sees_grad else outside
                rescale(hooks, scale)
                # A watch may unscale the gradients during the pass, which would underflow in half precision.
                _choose_grad_dtypes(own, user_sees_grad or bool(watches))
            elif scale is not None and user_sees_grad and dist.is_initialized():
                unscale_at_end = own  # record their norms again after DDP's all-reduce, to see other ranks' overflows
            BackwardPass(scale, stays_scaled, partial(self._end_pass, unscale_at_end)).start(hooks)

    def _hook_outside_tensors(self, graph: list[Any], own: list[GradHook]) -> list[GradHook]:
        """Return hooks for the other tensors that will get a ``grad``, such as an input or another model's weights."""
        tensors = [node.variable for node in graph if type(node).__name__ == "AccumulateGrad"]
        if self._layout.is_pipeline:  # the gradient of a stage's input stays scaled, for the stage before it
            tensors = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) or GradHook.find(tensor)]
        outside = list(set(map(hook_for, tensors)).difference(own))
        self._hooked_inputs |= {hook for hook in outside if not isinstance(hook.param, nn.Parameter)}
        return outside

    def _user_sees_during_pass(self, hooks: list[GradHook]) -> bool:
        """Return True if other code may use a gradient before the pass ends, so that it must arrive unscaled."""
        if any(hook.has_user_hooks for hook in hooks):
            return True
        # Under create_graph, the user may form a penalty from the gradients, so unscaling must be part of the graph.
        gradients = (hook.param.grad for hook in hooks)
        if torch.is_grad_enabled() or any(each is not None and each.requires_grad for each in gradients):
            return True
        # DDP adds up the ranks' gradients during the pass, and other ranks may have hooks.
        return self._exposed and (dist.is_initialized() or has_backward_hooks(self._modules))

    def _end_pass(self, to_unscale: list[GradHook]) -> None:
        with without_function_modes():
            if to_unscale:
                unscale(to_unscale)
            for hook in self.hooks.values():
                if hook.param.grad is not None:
                    hook.remember_grad()
                    self._filled[hook] = hook.resets

    def _was_cleared(self, hook: GradHook) -> bool:
        return hook.resets != self._filled.get(hook, hook.resets) or hook.cleared_by_user

    def _discard_update_if_cleared(self) -> None:
        """Forget the micro-batches so far if the user has cleared all of their gradients, as ``zero_grad`` does."""
        filled = [hook for hook in self._filled if hook.param in self.optimized] or list(self._filled)
        if filled and all(map(self._was_cleared, filled)):
            self._discarded_norms = self._original_norms()
            self._batches = [batch for batch in self._batches if not batch.backpropagated]
            self._filled, self._by_loss = {}, {}

    def _original_norms(self) -> Gradients:
        return {name: hook.original_norm for name, hook in self.hooks.items() if hook.original_norm is not None}

    def take_discarded_overflow(self) -> list[str]:
        """Return the parameters that had overflowed in an update that the user has since cleared."""
        self._discard_update_if_cleared()
        norms, self._discarded_norms = self._discarded_norms, {}
        return non_finite(norms.items()) if norms else []

    def _check_user_changes(self) -> None:
        """Account for the user's changes to the gradients since the last pass. Raise on an unsupported change."""
        self._discard_update_if_cleared()
        for name, hook in self.hooks.items():
            parts, gradient = [part for part in self._by_loss.values() if name in part], hook.param.grad
            if parts and self._was_cleared(hook):
                for part in parts:
                    del part[name]
            elif parts and hook.changed_by_user:
                self._refuse("A balancer forms the gradient only at the update: use grad_clip=, and leave grad alone")
            if gradient is None:
                continue
            if gradient.is_sparse and self._layout.distributed:
                self._refuse(f"{name} has a sparse gradient, which ranks cannot exchange; build it with sparse=False")
            if hook.missed_scale and not self._layout.is_pipeline and stored(gradient).any():
                self._refuse(
                    f"{name} has a gradient from a backward pass without the loss scale. Call "
                    "wrapper.scale(loss).backward() in place of loss.backward(), or drop it with zero_grad(). A stage "
                    'of a pipeline needs layout="stages".'
                )

    def _refuse(self, message: str) -> NoReturn:
        self.clear()
        raise ValueError(message)

    def take(self) -> Evaluation:
        """Return the accumulated loss and gradients, and start a new update with every ``grad`` set to None."""
        reduced_by_ddp = () if self._ddp is None else self._ddp.take_reduced()
        self._skips.history.start_fetching()  # start this GPU transfer now, so that it shares the gradient norm's sync
        scale = self._skips.scaler.scale
        params = {name: hook.param for name, hook in self.hooks.items()}
        with_grad = [hook for hook in self.hooks.values() if hook.param.grad is not None]
        if not self._connected:
            self.ranks = self._layout.connect(params, scale, bool(self._batches), bool(with_grad))
            self._connected = True
        self._check_user_changes()
        if self._skips.scaled and with_grad and all(hook.last_seen is None for hook in with_grad):
            self._refuse(
                "These gradients were assigned, so the wrapper cannot tell whether they include the loss scale. "
                "Call wrapper.scale(loss).backward(), after which grad may be changed."
            )
        if self.ranks.group is None and not self._by_loss and all(hook.scale == 1 for hook in with_grad):
            scale = 1.0  # they are unscaled already. With several ranks, that might not be true on all of them
        zero = torch.zeros((), device=next(iter(params.values())).device)
        evaluation = Evaluation(
            scale,
            self.ranks,
            self._clipping.limit,
            self._clipping.norm_type,
            batches=self._batches,
            local_loss=sum((batch.loss.to(zero.device) for batch in self._batches), zero),
            params=params,
            gradients=self._pop_gradients(scale),
            gradients_by_loss=self._by_loss,
            original_norms=self._original_norms(),
            reduced_by_ddp=reduced_by_ddp,
        )
        self.clear()
        return evaluation

    def _pop_gradients(self, scale: float) -> Gradients:
        """Empty every ``grad``, and return the gradients times ``scale``. Bring ``_by_loss`` to that scale too."""
        if self._by_loss_scale != scale:
            factor, self._by_loss_scale = scale / self._by_loss_scale, scale
            for part in self._by_loss.values():
                part.update({name: upcast(gradient) * factor for name, gradient in part.items()})
        rescale(self.hooks.values(), scale)
        gradients = {}
        for name, hook in self.hooks.items():
            if (gradient := hook.param.grad) is not None:
                gradient = gradient.coalesce() if gradient.is_sparse else gradient
                gradients[name] = gradient.detach() if gradient.requires_grad else gradient
                hook.set_grad(None)
        return gradients

    @contextmanager
    def keeping_losses_apart(self, user_sees_grad: bool) -> Iterator[Callable[[str], None]]:
        """Yield a function that stores the last backward pass's gradients under its loss's name, for a balancer."""
        self._check_user_changes()
        for hook in self.hooks.values():
            hook.reset_if_cleared()
        scaler, user_sees_grad = self._skips.scaler, user_sees_grad and self._exposed
        unnamed = self._pop_gradients(scaler.scale)
        yield lambda name: add_gradients(self._by_loss.setdefault(name, {}), self._pop_gradients(scaler.scale))
        if user_sees_grad:  # leave a tiny placeholder in each empty grad, so that we can detect a zero_grad
            for name in {name for part in self._by_loss.values() for name in part} - unnamed.keys():
                param = self.hooks[name].param
                dtype = torch.promote_types(param.dtype, torch.float32)
                unnamed[name] = torch.full_like(param, FLOAT32.smallest_normal, dtype=dtype)
        for name, gradient in unnamed.items():
            self.hooks[name].set_grad(gradient)
        if user_sees_grad:
            unscale(self.hooks.values())


def _choose_grad_dtypes(hooks: list[GradHook], user_sees_grad: bool) -> None:
    """Let a half weight's first gradient stay in half precision if no user code will see it. Sum later ones in FP32."""
    for hook in hooks:
        if hook.needs_scale and hook.param.dtype in HALF_TYPES:
            if hook.param.grad is not None:
                hook.set_grad(upcast(hook.param.grad))
            elif not user_sees_grad:
                hook.param.grad_dtype = hook.param.dtype
