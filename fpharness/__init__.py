"""Train a model in a chosen floating-point precision, and learn how few bits it needs.

The names in ``__all__`` are the public interface. Everything in the sub-packages is internal. The public names are
imported on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fpharness import opened_files
from fpharness.errors import DivergenceError, MinGradScaleError, NaNError

if TYPE_CHECKING:
    from fpharness.optim.adam import Adam
    from fpharness.optim.balancer import GradBalancer
    from fpharness.optim.lamb import LAMB
    from fpharness.optim.sam import SAM
    from fpharness.precision.scaler import LossScaler
    from fpharness.precision.wrappers import AMPOptimizer, FP16Optimizer, FP32Optimizer, wrap
    from fpharness.run.run import Run
    from fpharness.translation.models.base import TranslationModel
    from fpharness.translation.stored.translator import Translator

__version__ = "0.4.0"

opened_files.start_watching()  # a script reads its config before it opens a Run

__all__ = [
    "LAMB",
    "SAM",
    "AMPOptimizer",
    "Adam",
    "DivergenceError",
    "FP16Optimizer",
    "FP32Optimizer",
    "GradBalancer",
    "LossScaler",
    "MinGradScaleError",
    "NaNError",
    "Run",
    "TranslationModel",
    "Translator",
    "wrap",
]

_HOMES = {
    "AMPOptimizer": "precision.wrappers",
    "Adam": "optim.adam",
    "FP16Optimizer": "precision.wrappers",
    "FP32Optimizer": "precision.wrappers",
    "GradBalancer": "optim.balancer",
    "LAMB": "optim.lamb",
    "LossScaler": "precision.scaler",
    "Run": "run.run",
    "SAM": "optim.sam",
    "TranslationModel": "translation.models.base",
    "Translator": "translation.stored.translator",
    "wrap": "precision.wrappers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
