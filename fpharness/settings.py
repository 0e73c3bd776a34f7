"""The base class of every section of settings, the types of their numbers, and the markers for what a key affects."""

from enum import Enum, auto
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Count = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=0)]
Positive = Annotated[float, BeforeValidator(_refuse_bool), Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, BeforeValidator(_refuse_bool), Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, BeforeValidator(_refuse_bool), Field(ge=0, lt=1)]
Seed = Annotated[Natural, Field(lt=2**63)]


class Effect(Enum):
    """What happens when a key changes. Resuming, rescoring and comparing each consult this."""

    NONE = auto()  # no result changes
    RESULTS = auto()  # only the results change: a run can still resume, and the arms of a comparison stay paired
    CHECKPOINT = auto()  # a checkpoint's tensors, or its position in the data, become invalid
    PAIRING = auto()  # the initial weights, the batches or the dropout masks change
    SCORING = auto()  # the same weights get other scores


# Wrap the type of every key, or of its whole section, in one or more of these, as in Fixed[Unpairs[Count]].
T = TypeVar("T")
Inert = Annotated[T, Effect.NONE]
Free = Annotated[T, Effect.RESULTS]
Fixed = Annotated[T, Effect.CHECKPOINT]
Unpairs = Annotated[T, Effect.PAIRING]
Rescores = Annotated[T, Effect.SCORING]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)
