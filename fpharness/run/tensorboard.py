"""A listener that mirrors a run's events to TensorBoard."""

from importlib.util import find_spec
from pathlib import Path

from fpharness.errors import InputError
from fpharness.run.events import Event, Skip, Step, Validation

_SCALARS = {
    Step: ("train", ("loss", "lr", "grad_norm", "weight_norm", "loss_scale")),
    Skip: ("skip", ("loss_scale", "tokens_lost")),
    Validation: ("validation", ("loss", "nll", "bleu")),
}


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("train.tensorboard needs the tensorboard extra: pip install tensorboard")


class TensorBoardLog:
    def __init__(self, folder: Path, update: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=update + 1)  # hides what a resumed run repeats

    def write(self, event: Event) -> None:
        section, names = _SCALARS.get(type(event), ("", ()))
        for name in names:
            if (value := getattr(event, name)) is not None:
                self._writer.add_scalar(f"{section}/{name}", value, event.update)

    def close(self) -> None:
        self._writer.close()
