"""A listener that mirrors a run's events to TensorBoard."""

from pathlib import Path

import numpy as np

from fpharness.numerics.histogram import LayerGradients
from fpharness.run.files.events import Event, Gradients, Skip, Step, Validation
from fpharness.run.files.summary import Scores

_SCALARS = {
    Step: ("train", ("loss", "lr", "grad_norm", "weight_norm", "loss_scale")),
    Skip: ("skip", ("loss_scale", "tokens_lost")),
    Validation: ("validation", ("loss", "nll")),
}


class TensorBoardLog:
    def __init__(self, folder: Path, update: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=update + 1)  # hide the steps that a resume will repeat

    def write(self, event: Event) -> None:
        section, names = _SCALARS.get(type(event), ("", ()))
        for name in names:
            if (value := getattr(event, name)) is not None:
                self._writer.add_scalar(f"{section}/{name}", value, event.update)
        for name, value in event.scores.items() if isinstance(event, Validation) else ():
            self._writer.add_scalar(f"validation/{name}", value, event.update)
        for layer_name, layer in event.layers.items() if isinstance(event, Gradients) else ():
            self._write_layer(layer_name or "model", layer, event.update)

    def _write_layer(self, name: str, layer: LayerGradients, update: int) -> None:
        for kind, histogram in (("weights", layer.weights), ("activations", layer.activations)):
            if histogram and histogram.counts:
                counts = np.array(histogram.counts, float)
                powers = histogram.lowest_exponent + np.arange(len(counts))
                moments = counts.sum(), counts @ powers, counts @ powers**2
                self._writer.add_histogram_raw(
                    f"log2_gradients/{name}/{kind}", powers[0], powers[-1] + 1, *moments, powers + 1, counts, update
                )
        for role, rounding in (layer.rounding or {}).items():
            for figure, value in vars(rounding).items():
                if value is not None:
                    self._writer.add_scalar(f"rounding_{figure}/{name}/{role}", value, update)

    def write_scores(self, scores: Scores, update: int) -> None:
        for metric in scores.signatures:
            self._writer.add_scalar(f"test/{metric}", scores.of(metric), update)

    def close(self) -> None:
        self._writer.close()
