"""A translation model in training. It makes one attempt at a time, and can be saved and restored between attempts."""

import copy
import math
from collections import Counter
from dataclasses import replace

import torch

from fpharness.errors import DivergenceError, NaNError, abridge
from fpharness.machine.devices import peak_memory
from fpharness.numerics.tensors import is_sharded, local, norm, nudged, upcast, whole
from fpharness.precision.planning import layer_plans, plan_for
from fpharness.precision.skips import StepResult
from fpharness.precision.weights import non_finite_weights
from fpharness.run.alerts import RECIPE_REMEDIES
from fpharness.run.attempts import AttemptLog, lower_scale_may_help
from fpharness.run.evidence.coverage import Count, coverage_of
from fpharness.run.files.events import Skip, Step
from fpharness.run.journal import Journal
from fpharness.translation.models.layers import Dropout
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine
from fpharness.translation.stored.checkpoints import Progress, Snapshot, Tensors, layered
from fpharness.translation.stored.translator import build_engine
from fpharness.translation.training.average import MovingAverage
from fpharness.translation.training.feed import Feed, TrainingData, Work, seed_generators
from fpharness.translation.training.footprint import Sizes, moment_bytes
from fpharness.translation.training.optimizers import (
    TRAINED,
    build_optimizer,
    export_state,
    import_state,
    learning_rate,
)
from fpharness.translation.training.pretrained.loading import load_pretrained, model_for
from fpharness.translation.training.pretrained.lora import base_of
from fpharness.translation.training.recompute import recompute_activations
from fpharness.translation.training.strategies import DataParallel


class Trainer:
    """Holds the model, its wrapper and its optimizer. Without a ``journal``, attempts are counted but not logged."""

    def __init__(
        self, recipe: Recipe, data: TrainingData, strategy: DataParallel, journal: Journal | None = None
    ) -> None:
        self.recipe, self.data, self.strategy = recipe, data, strategy
        self.device = strategy.world.device
        seed_generators(recipe.seed, self.device)
        model = model_for(recipe, data.tokenizer)  # built on the CPU, so that every device starts from the same weights
        for module in model.modules():
            if isinstance(module, Dropout):
                module.hashed = recipe.train.dropout_masks == "hashed"
        self._parameter_names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        if recipe.train.nudge:
            model.load_state_dict(self._nudged(model.state_dict()))
        self.parameter_count = sum(param.numel() for param in model.parameters())
        self._trainable_count = sum(param.numel() for param in model.parameters() if param.requires_grad)
        self.sizes = Sizes.of(
            model, data.tokenizer.vocabulary.size, data.train.most_padded_tokens() // strategy.replicas
        )
        if recipe.train.recompute:
            recompute_activations(model)
        self._asked_plan = recipe.precision.plan.over(recipe.schedule.updates or data.planned_updates)
        # The plan must be made from the whole model, before the strategy divides it among the processes.
        self.plan = plan_for(model, self._asked_plan)
        self.layer_plans = layer_plans(model, self.plan)
        self.wrapper = strategy.wrap(model.to(self.device), recipe, self.plan)
        self.base = base_of(self.wrapper.model)
        self.optimizer = build_optimizer(self.wrapper.fp32_params, recipe)
        self._average = MovingAverage(self.wrapper, recipe.train.ema_decay) if recipe.train.ema_decay else None
        pieces = max(recipe.train.accumulate, strategy.least_parts)
        self.feed = Feed(data, recipe, pieces, strategy.replica, strategy.replicas, self.device.type == "cuda")
        self.journal = journal or Journal(RECIPE_REMEDIES)
        self.attempts = AttemptLog(self.journal, self.wrapper, recipe.train.probe_every, strategy.assemble)
        self.progress = Progress()
        self.attempts.continue_from(self.progress)
        self.coverage = coverage_of(self.plan, ())
        self._remember_state()

    def _remember_state(self) -> None:
        """Save the counters and the loss scale, which ``failure_snapshot`` needs if the next attempt diverges."""
        self._before_attempt = (copy.copy(self.progress), self.wrapper.skips.state_dict())

    @property
    def epoch(self) -> float:
        return self.progress.position / len(self.data.train)

    @property
    def current_recipe(self) -> Recipe:
        """The recipe with the precision that is now in use, and no switch."""
        return self.recipe.in_phase(0 if self.wrapper.plan == self.plan.phases[0] else -1)

    @property
    def out_of_patience(self) -> bool:
        stale = sum(attempt > (self.progress.best or 0) for attempt in self.progress.validated)
        return stale >= (self.recipe.validation.patience or math.inf)

    @property
    def reached_planned_length(self) -> bool:
        train, progress = self.recipe.train, self.progress
        return (progress.update if train.max_updates else progress.position) >= self.data.planned_updates

    @property
    def finished(self) -> bool:
        return self.out_of_patience or self.reached_planned_length

    def try_largest_batch(self) -> None:
        """Dry-run the largest batch, to find out early if memory is short, and to count its FLOPs.

        If the plan has a switch, this is done in both of its phases.
        """
        trained = (local(param) for param in self.wrapper.parameters() if param.requires_grad)
        sizes = (int(param.numel() * moment_bytes(self.recipe)) for param in trained)
        reserved = [torch.zeros(size, dtype=torch.uint8, device=self.device) for size in sizes]
        work, plan, counts = self.feed.work(self.data.train.largest(), 0), self._asked_plan, []
        length = self.data.planned_updates
        switch = min(int(plan.switch.at), length) if plan.switch else length
        for start, end in ((0, switch), (switch, length))[: 1 + (switch < length)]:
            self.wrapper.set_updates(start)
            count = Count(eager=True)
            try:
                self.dry_run(work)
            finally:
                flops = count.finish(plan, [self.wrapper], start)
            counts.append((sum(map(Counter, self.strategy.world.share(flops)), Counter()), end - start))
        self.wrapper.set_updates(self.progress.update)
        self.coverage = coverage_of(plan, counts)
        del reserved

    def dry_run(self, work: Work) -> None:
        """Run the forward and backward passes of an attempt, and then undo their effects."""
        buffers = {buffer: buffer.clone() for buffer in self.wrapper.model.buffers()}
        self.strategy.backward(self.wrapper, self.optimizer, work.parts)
        self.wrapper.zero_grad()
        generator = self.wrapper.skips.generator
        generator.begin(generator.seed, generator.attempt)
        for buffer, value in buffers.items():
            buffer.data.copy_(value)

    def log_start(self) -> None:
        self.attempts.start(
            self._asked_plan,
            self.strategy.world.size,
            self.layer_plans,
            parameters=self.parameter_count,
            trainable_parameters=self._trainable_count,
            accumulate=self.recipe.train.accumulate,
            planned_updates=self.data.planned_updates,
            batches_per_epoch=len(self.data.train),
        )

    def attempt(self) -> Step | Skip:
        """Try to make one update from the next batch, and log the result."""
        self.journal.lap()  # validation and checkpoints do not count as training time
        self._remember_state()
        work = self.feed.at(self.progress.position)
        lr = learning_rate(self.recipe, self.progress.update + 1, self.data.planned_updates)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        try:
            with self.attempts.probing():
                result = self.strategy.step(self.wrapper, self.optimizer, work.parts)
        except DivergenceError as error:
            if error.result is not None:
                self._after_skip(error.result, work, lr)
            raise
        return self._after_update(result, work, lr) if result.applied else self._after_skip(result, work, lr)

    def _after_update(self, result: StepResult, work: Work, lr: float) -> Step | Skip:
        update = self.progress.update + 1
        self.progress.position, self.progress.retries = self.progress.position + 1, 0
        if self._average:
            self._average.add(update)
        assert result.loss is not None
        return self.attempts.record(
            replace(result, loss=result.loss * work.per_target_token),
            lr,
            tokens=work.tokens,
            epoch=round(self.epoch, 4),
            weight_norm=self._weight_norm() if update % self.recipe.train.log_every == 0 else None,
        )

    def _after_skip(self, result: StepResult, work: Work, lr: float) -> Step | Skip:
        """Move on to the next batch, unless the recipe asks to retry this one at the lower loss scale."""
        progress, precision = self.progress, self.recipe.precision
        may_retry = precision.on_overflow == "retry" and progress.retries < precision.max_retries
        retry = may_retry and lower_scale_may_help(self.wrapper, result)
        progress.retries = progress.retries + 1 if retry else 0
        progress.position += not retry
        lines = self.data.corpus.train.lines_of(work.pairs)
        return self.attempts.record(result, lr, tokens=work.tokens, lines=lines, retry=retry)

    def _weight_norm(self) -> float:
        trained = ((name, param) for name, param in self.wrapper.named_parameters() if param.requires_grad)
        norms = {name: float(norm(param.detach())) for name, param in trained}
        return math.hypot(*self.strategy.assemble(norms).values())

    def weights(self, averaged: bool = True) -> Tensors:
        """Return the model's weights, or their moving average, without a frozen base. Every process must call this.

        The tensors are not copies, so they are valid only until the next attempt.
        """
        state: Tensors = {name: whole(value) for name, value in self.wrapper.model.state_dict().items()}
        if self._average and averaged and self.progress.update:
            state = self._average.in_place_of(state)
        return self.strategy.assemble({name: value.cpu() for name, value in state.items()})

    def engine_for(self, weights: Tensors) -> Engine:
        """Build a copy of the model with these weights, ready to translate. Under LoRA, it shares the frozen base."""
        return build_engine(
            self.current_recipe, self.data.tokenizer, layered(self.base, weights), self.device, share=True
        )

    def _stored_weights(self, averaged: bool = True) -> Tensors:
        """Return the weights in FP32. Tied weights are cloned, since safetensors refuses shared memory."""
        weights, seen = {}, set()
        for name, value in self.weights(averaged).items():
            memory = value.untyped_storage().data_ptr()
            weights[name] = upcast(value.clone() if memory in seen else value)
            seen.add(memory)
        return weights

    def load_weights(self, weights: Tensors) -> None:
        """Load all of the model's weights, including a frozen base."""
        if self.recipe.model.pretrained and not any(map(is_sharded, self.wrapper.parameters())):
            load_pretrained(self.wrapper.model, weights)
        else:
            self.wrapper.load_full_state_dict(self.strategy.own(weights, self.wrapper.model))

    def start_from(self, weights: Tensors) -> None:
        """Load the initial weights of a fine-tuning run, with the noise of ``train.nudge`` if that is set.

        Under LoRA, only the adapter gets that noise, and ``__init__`` has already added it.
        """
        self.load_weights(self._nudged(weights) if self.recipe.train.nudge and not self.base else weights)

    def _nudged(self, weights: Tensors) -> Tensors:
        size, seed = self.recipe.train.nudge or 0, self.recipe.seed
        return {
            name: nudged(value, size, seed) if name in self._parameter_names else value
            for name, value in weights.items()
        }

    def check_weights(self) -> None:
        """Raise if any weight is infinite or NaN, so that no checkpoint ever holds such weights."""
        own = non_finite_weights(self.wrapper.model)
        if broken := sorted({name for part in self.strategy.world.share(own) for name in part}):
            self._remember_state()
            raise NaNError(f"These weights are infinite or NaN: {abridge(broken)}", broken)

    def snapshot(self) -> Snapshot:
        peaks = self.strategy.world.share(peak_memory(self.device))
        self.progress.peak_memory_bytes = max(self.progress.peak_memory_bytes, *peaks)
        state = self.strategy.assemble(export_state(self.optimizer, dict(self.wrapper.named_parameters())))
        if self._average:
            state |= {f"{TRAINED}/{name}": value for name, value in self._stored_weights(averaged=False).items()}
        return Snapshot(
            copy.deepcopy(self.progress),
            self.wrapper.skips.state_dict(),
            {"weights": self._stored_weights(), "optimizer": state},
        )

    def failure_snapshot(self) -> Snapshot:
        """Return the state just before the attempt that diverged, with its batch. That attempt changed no weights."""
        progress, scalars = self._before_attempt
        store, pairs = self.feed.tokens(self.feed.at(progress.position).pairs, progress.position)
        batch = {name: torch.from_numpy(store.padded(pairs, side)) for side, name in enumerate(("source", "target"))}
        return Snapshot(progress, scalars, self.snapshot().tensors | {"batch": batch})

    def restore(self, snapshot: Snapshot) -> None:
        """Continue from a checkpoint. Under LoRA, the caller must have loaded the frozen base."""
        self.progress = snapshot.progress
        self.attempts.continue_from(self.progress)
        weights, state = snapshot.tensors["weights"], snapshot.tensors["optimizer"]
        if self._average:
            self._average.load(weights)
            weights = {name: state[f"{TRAINED}/{name}"] for name in weights}
        self.load_weights(layered(weights, self.base))
        self.wrapper.continue_from(snapshot.scalars | {"updates": self.progress.update})
        import_state(self.optimizer, dict(self.wrapper.named_parameters()), state, self.progress.update)
