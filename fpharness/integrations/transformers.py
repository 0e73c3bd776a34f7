"""Putting Hugging Face's ``Trainer`` under a ``Run``."""

from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, set_seed
from transformers.trainer_pt_utils import find_batch_size

from fpharness.errors import InputError
from fpharness.optim.adam import Adam
from fpharness.precision.update import Wrapper
from fpharness.run.run import Run


class _ScalerAdapter(TrainerCallback):
    """Poses as Accelerate's ``GradScaler``, which is called for each loss, each step and each checkpoint."""

    def __init__(self, trainer: Trainer, run: Run, options: dict[str, Any]) -> None:
        self._trainer, self._run, self._options = trainer, run, options

    @cached_property
    def wrapper(self) -> Wrapper:
        return self._run.wrap(self._trainer.model_wrapped, **self._options)

    def scale(self, loss: Tensor) -> Tensor:
        return self.wrapper.scale(loss)

    def step(self, optimizer: Optimizer, closure: None = None) -> None:
        """Apply the update, or skip it.

        After a skip, Accelerate sees that the optimizer has not stepped, so Trainer does not step the scheduler.
        """
        self.wrapper.update(optimizer)

    def update(self) -> None:
        """Do nothing, because ``step`` has already moved the loss scale."""

    def state_dict(self) -> dict[str, Any]:
        return self.wrapper.skips.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "scaler" in state:  # a GradScaler saves to the same file
            self.wrapper.continue_from(state)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.wrapper.zero_grad()  # with several processes, this first use of self.wrapper wraps the model

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        trainer, held_out = self._trainer, self._trainer.eval_dataset
        if isinstance(held_out, dict):
            self._run.validate(self._losses, chain.from_iterable(map(trainer.get_eval_dataloader, held_out)))
        elif held_out is not None:
            self._run.validate(self._losses, trainer.get_eval_dataloader())

    def _losses(self, batch: Any) -> tuple[Tensor, int]:
        """Return the batch's summed loss and its number of examples, to match Trainer's ``eval_loss``."""
        size = find_batch_size(batch) or 1
        loss = self._trainer.prediction_step(self.wrapper.model, batch, prediction_loss_only=True)[0]
        if loss is None:
            raise InputError("The eval_dataset gives no loss. Give it labels, or name them in label_names.")
        return loss * size, size


def _check_supported(trainer: Trainer) -> None:
    args = trainer.args
    own_precision = trainer.accelerator.mixed_precision != "no" or args.fp16_full_eval or args.bf16_full_eval
    if own_precision or args.fp16 or args.bf16:
        raise InputError(
            "The Run chooses the precision. Turn off fp16 and bf16 in TrainingArguments and in Accelerate."
        )
    if args.n_gpu > 1:
        raise InputError(
            f"On {args.n_gpu} GPUs, Trainer would use nn.DataParallel, whose replicas do not follow the Run's "
            "precision. Start the script with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise InputError("DeepSpeed and Trainer's FSDP manage the precision themselves. Use plain data parallelism.")
    if trainer.model_init is not None:
        raise InputError("With model_init, Trainer would train another model, not the attached one. Pass model=.")
    if trainer.optimizer is not None and getattr(trainer.optimizer, "_is_accelerate_prepared", False):
        raise InputError("This Trainer has already trained. Attach a new one, before its train().")
    if isinstance(trainer.accelerator.scaler, _ScalerAdapter):
        raise InputError("This Trainer is already attached to a Run.")


def _use_our_adam(trainer: Trainer) -> None:
    """Replace torch's AdamW with ours, which takes the same steps and can apply them to half weights."""
    kind, settings = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(trainer.args)
    if kind is torch.optim.AdamW and settings.keys() <= {"lr", "betas", "eps", "fused"}:
        ours = {key: value for key, value in settings.items() if key != "fused"}
        trainer.optimizer_cls_and_kwargs = Adam, ours | {"decoupled_weight_decay": True}


def attach(trainer: Trainer, run: Run, **options: Any) -> None:
    """Train in the run's plan and with its seed, and validate on ``eval_dataset``. ``options`` go to ``run.wrap``."""
    _check_supported(trainer)
    trainer.args.seed = run.start().seed
    set_seed(run.seed)  # Trainer has already called this with its default seed
    trainer.accelerator.scaler = adapter = _ScalerAdapter(trainer, run, options)
    trainer.add_callback(adapter)
    if trainer.args.world_size == 1:  # with several processes, wait until Trainer has added DDP
        adapter.on_train_begin()
    if trainer.optimizer is None and any(mode.masterless and not mode.cast for mode in run.plan.modes):
        _use_our_adam(trainer)
