"""The update in progress: its micro-batches, and their gradients."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from fpharness.numerics.formats import FLOAT32
from fpharness.numerics.tensors import HALF_TYPES, non_finite, stored, upcast
from fpharness.optim.balancer import GradBalancer
from fpharness.precision.evaluation import Evaluation, add_balanced, add_gradients, measure
from fpharness.precision.leaves import BackwardPass, Leaf, carry, reveal
from fpharness.precision.ranks import Gradients, ProcessLayout, Ranks
from fpharness.precision.skips import SkipRecord
from fpharness.torch_compat import COMPILED_FUNCTIONS, function_of, has_backward_hooks, without_function_modes

_QUIET_FUNCTIONS = ("fpharness.", "torch.utils.checkpoint", COMPILED_FUNCTIONS)  # whose backward runs no user's hook


@dataclass(eq=False)
class MicroBatch:
    loss: Tensor
    closure: Callable[[], Any] | None  # None where we were given a value
    backpropagated: bool = False


def nodes_behind(loss: Tensor) -> Iterator[Any]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:  # which grows
        yield node
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


def _runs_users_code(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) and not function_of(node).__module__.startswith(_QUIET_FUNCTIONS)


class Accumulator:
    """Gathers gradients in ``grad``, and notices when the user's ``zero_grad`` has dropped them.

    With ``exposed``, code that is not ours may see them, and may send them to parameters outside the model.
    """

    def __init__(
        self, model: nn.Module, layout: ProcessLayout, skips: SkipRecord, norm_type: float, exposed: bool
    ) -> None:
        self._model, self._modules = model, list(model.modules())
        self._layout, self._skips, self._norm_type, self._exposed = layout, skips, norm_type, exposed
        self._ranks: Ranks | None = None
        self.leaves: dict[str, Leaf] = {}
        self.optimized: set[Tensor] = set()  # the parameters that some optimizer holds
        self._batches: list[MicroBatch] = []
        self._fed: dict[Leaf, int] = {}  # the generation of each gradient that those have added to
        self._named: dict[str, Gradients] = {}  # by loss, under a balancer
        self._named_scale = 1.0
        self._dropped_norms: Gradients = {}
        self._inputs: set[Leaf] = set()  # plain tensors that the passes have reached, watched until the update

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts afresh."""
        return vars(Accumulator(self._model, self._layout, self._skips, self._norm_type, self._exposed))

    @property
    def ranks(self) -> Ranks:
        """Until they meet in the first ``settle``, this process is alone."""
        return self._ranks or Ranks()

    @property
    def in_progress(self) -> bool:
        return any(batch.backpropagated for batch in self._batches)

    @property
    def _scale(self) -> float:
        return self._skips.scaler.scale

    @property
    def _scaling(self) -> bool:
        return self._skips.scaled or self._scale != 1  # a scale can be assigned in any mode

    def include(self, name: str, param: Tensor, own: bool) -> None:
        if not (param.is_floating_point() or param.is_complex()) or param.is_inference():
            return
        staged = self._layout.staged  # the gradients may come from a later stage, which has scaled them
        reached_unseen = Leaf.on(param) is None and param.grad is not None and (self.in_progress or staged)
        leaf = self.leaves[name] = Leaf.of(param)
        leaf.owners.add(self)
        leaf.chained_to = self._skips.scaler if staged else None
        if own:
            leaf.needs_scale = self._skips.scaled
            leaf.clear()
        elif reached_unseen:
            leaf.carried = self._scale
            leaf.look()

    def release(self) -> None:
        self.clear()
        for leaf in self.leaves.values():
            leaf.leave(self)
        self.leaves = {}

    def scaled(self, loss: Tensor, batch: MicroBatch | None, visible: bool) -> Tensor:
        """``loss`` times the scale. It counts from its backward pass on, since a ``zero_grad`` may come first.

        With ``visible``, the caller gets control between that pass and the update.
        """
        behind = [*nodes_behind(loss)] if self._exposed and self._scaling and not self._layout.sharded else []
        scale = self._scale

        def begin(_: Tensor) -> None:
            with without_function_modes():
                self._begin(scale, batch, behind, visible and self._exposed)

        scaled = loss * scale
        if scaled.requires_grad:
            scaled.register_hook(begin)
        if batch is not None:
            self._batches.append(batch)
        return scaled

    def _begin(self, scale: float, batch: MicroBatch | None, behind: list[Any], visible: bool) -> None:
        self._catch_up()
        if not self.in_progress:
            self._skips.history.forget_update()
        if batch is not None:
            batch.backpropagated = True
        own = [leaf for leaf in self.leaves.values() if leaf.param.requires_grad]
        tensors = [node.variable for node in behind if type(node).__name__ == "AccumulateGrad"]
        # A stage's input keeps the scale, for the backward pass of the stage before it.
        reached = {Leaf.of(t) for t in tensors if isinstance(t, nn.Parameter) or Leaf.on(t) or not self._layout.staged}
        others = list(reached.difference(own))
        self._inputs |= {leaf for leaf in others if not isinstance(leaf.param, nn.Parameter)}
        for leaf in own + others:
            leaf.notice_drop()
        in_bulk = self._scaling and (self._layout.sharded or not self._seen_during_pass(own + others, behind))
        if in_bulk:
            carry(own + others, scale)
            _choose_gradient_types(own, visible)
        shown = (own + others if visible else others) if in_bulk else []
        if self._scaling and visible and dist.is_initialized():  # another rank's overflow shows only once DDP has ended
            shown = shown or own
        end = partial(self._end, shown)
        BackwardPass(scale if self._scaling else None, in_bulk, end).begin(own + others)

    def _seen_during_pass(self, leaves: list[Leaf], behind: list[Any]) -> bool:
        """Whether code that is not ours may use a gradient before the pass ends, so that it must arrive unscaled."""
        if any(leaf.watched for leaf in leaves):
            return True
        # Under create_graph, a penalty may be formed from the gradients. Their unscaling must be part of its graph.
        gradients = (leaf.param.grad for leaf in leaves)
        if torch.is_grad_enabled() or any(each is not None and each.requires_grad for each in gradients):
            return True
        # DDP adds up the ranks' gradients during the pass, and only some of the ranks may have hooks.
        return self._exposed and (
            dist.is_initialized() or any(map(_runs_users_code, behind)) or has_backward_hooks(self._modules)
        )

    def _end(self, shown: list[Leaf]) -> None:
        reveal(shown)
        for leaf in self.leaves.values():
            if leaf.param.grad is not None:
                leaf.look()
                self._fed[leaf] = leaf.generation

    def _dropped(self, leaf: Leaf) -> bool:
        return leaf.generation != self._fed.get(leaf, leaf.generation) or leaf.dropped

    def _notice_dropped_update(self) -> None:
        fed = [leaf for leaf in self._fed if leaf.param in self.optimized] or list(self._fed)
        if fed and all(map(self._dropped, fed)):
            self._dropped_norms = {name: leaf.norm for name, leaf in self.leaves.items() if leaf.norm is not None}
            self._batches = [batch for batch in self._batches if not batch.backpropagated]
            self._fed, self._named = {}, {}

    def _catch_up(self) -> None:
        """Take in what the user has done to the gradients since we last looked."""
        self._notice_dropped_update()
        for name, leaf in self.leaves.items():
            parts, gradient = [part for part in self._named.values() if name in part], leaf.param.grad
            if parts and self._dropped(leaf):
                for part in parts:
                    del part[name]
            elif parts and leaf.touched:
                self._refuse("A balancer forms the gradient only at the update: use grad_clip=, and leave grad alone")
            if gradient is not None and gradient.is_sparse and self._layout.joined:
                self._refuse(f"{name} has a sparse gradient, which ranks cannot exchange; build it with sparse=False")
            if leaf.unannounced and not self._layout.staged and gradient is not None and stored(gradient).any():
                self._refuse(
                    f"{name} has a gradient from a backward pass without the loss scale. Call "
                    "wrapper.scale(loss).backward() in place of loss.backward(), or drop it with zero_grad(). A stage "
                    'of a pipeline needs layout="stages".'
                )

    def take_dropped_overflow(self) -> list[str]:
        """Return the parameters that had overflowed in an update that the user's code has since dropped."""
        self._notice_dropped_update()
        norms, self._dropped_norms = self._dropped_norms, {}
        return non_finite(norms.items()) if norms else []

    def _refuse(self, message: str) -> NoReturn:
        self.clear()
        raise ValueError(message)

    def _lift(self, scale: float) -> Gradients:
        """Empty every ``grad``, and give what they held. They and the named parts then carry ``scale``."""
        for part in self._named.values() if self._named_scale != scale else ():
            part.update({name: upcast(gradient) * (scale / self._named_scale) for name, gradient in part.items()})
        self._named_scale, lifted = scale, {}
        carry(self.leaves.values(), scale)
        for name, leaf in self.leaves.items():
            if (gradient := leaf.param.grad) is not None:
                gradient = gradient.coalesce() if gradient.is_sparse else gradient
                lifted[name] = gradient.detach() if gradient.requires_grad else gradient
                leaf.hold(None)
        return lifted

    @contextmanager
    def naming(self, visible: bool) -> Iterator[Callable[[str], Any]]:
        """Gives a function that files what the last backward pass made under the name of its loss."""
        self._catch_up()
        for leaf in self.leaves.values():
            leaf.notice_drop()
        plain, visible = self._lift(self._scale), visible and self._exposed
        yield lambda loss_name: add_gradients(self._named.setdefault(loss_name, {}), self._lift(self._scale))
        for name in {name for part in self._named.values() for name in part} - plain.keys() if visible else ():
            param = self.leaves[name].param  # its gradient is a placeholder that only a zero_grad makes zero
            plain[name] = torch.full_like(
                param, FLOAT32.smallest_normal, dtype=torch.promote_types(param.dtype, torch.float32)
            )
        for name, gradient in plain.items():
            self.leaves[name].hold(gradient)
        reveal(self.leaves.values() if visible else ())

    def clear(self) -> None:
        for leaf in self.leaves.values():
            leaf.clear()
        for leaf in (leaf for leaf in self._inputs if not leaf.owners):
            leaf.leave(self)
        self._batches, self._fed, self._named, self._inputs, self._dropped_norms = [], {}, {}, set(), {}

    def settle(
        self, balancer: GradBalancer | None, grad_clip: float, reduced: Collection[Tensor]
    ) -> tuple[Evaluation, list[MicroBatch]]:
        """Combine what has been gathered across ranks, unless it is ``reduced``, measure it, and start afresh."""
        params = {name: leaf.param for name, leaf in self.leaves.items()}
        held = [leaf for leaf in self.leaves.values() if leaf.param.grad is not None]
        self._ranks = self._ranks or self._layout.meet(params, self._scale, bool(self._batches), bool(held))
        self._catch_up()
        if self._skips.scaled and held and not any(leaf.accumulating for leaf in held):
            self._refuse(
                "These gradients were assigned, so the wrapper cannot tell whether they carry the loss scale. "
                "Call wrapper.scale(loss).backward(), after which grad may be changed."
            )
        # Whichever needs no conversion, except that all ranks must choose alike.
        scale = self._scale if self._layout.joined or self._named or any(leaf.carried != 1 for leaf in held) else 1.0
        arrived = {name: leaf.norm for name, leaf in self.leaves.items() if leaf.norm is not None}
        gradients, named, batches = self._lift(scale), self._named, self._batches
        self.clear()
        loss = sum((batch.loss.to(self._zero().device) for batch in batches), self._zero())
        measured = partial(measure, self.ranks, loss=loss, scale=scale, p=self._norm_type)
        averaged = self.ranks.alike(gradients, {name: param for name, param in params.items() if param in reduced})
        combined = partial(self.ranks.combine, params={name: params[name] for name in params if name not in averaged})
        gradients = {name: gradients[name] for name in gradients if name in averaged} | combined(gradients)
        norms = {}
        if balancer is not None:
            parts = {name: measured(combined(named.pop(name, {}))) for name in self.ranks.union(list(named))}
            norms = add_balanced(gradients, parts, balancer, grad_clip)
        evaluation = measured(gradients, arrived=arrived)
        evaluation.loss_norms = norms
        return evaluation, batches

    def _zero(self) -> Tensor:
        return torch.zeros((), device=next(iter(self.leaves.values())).param.device)

    def euclidean_norm(self, evaluation: Evaluation) -> float:
        if self._norm_type == 2:
            return evaluation.norm
        return measure(self.ranks, evaluation.gradients, self._zero(), evaluation.scale, 2).norm

    def by_parameter(self, gradients: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
        return {self.leaves[name].param: gradient for name, gradient in gradients.items()}


def _choose_gradient_types(leaves: list[Leaf], visible: bool) -> None:
    """A half weight's gradient stays half if it is the only one, and nobody sees it. A sum is formed in FP32."""
    for leaf in (leaf for leaf in leaves if leaf.needs_scale and leaf.param.dtype in HALF_TYPES):
        if leaf.param.grad is not None:
            leaf.hold(upcast(leaf.param.grad))
        elif not visible:
            leaf.param.grad_dtype = leaf.param.dtype
