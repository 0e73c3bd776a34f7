"""The base of every recipe section, and how a key declares what it affects."""

from enum import Enum, auto
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Count = Annotated[int, BeforeValidator(_number), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_number), Field(ge=0)]
Positive = Annotated[float, BeforeValidator(_number), Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, BeforeValidator(_number), Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, BeforeValidator(_number), Field(ge=0, lt=1)]


class Effect(Enum):
    NONE = auto()  # it changes no result
    RESULTS = auto()  # and nothing else: a resume may change it, and arms that differ in it stay paired
    CHECKPOINT = auto()  # a checkpoint's tensors, or its position in the data, mean nothing once it changes
    PAIRING = auto()  # it changes the initial weights, the batches or the dropout masks
    SCORING = auto()  # it changes the scores of given weights


# Every key has one or more of these, or else its whole section has. They nest, as in Fixed[Unpairs[Count]].
T = TypeVar("T")
Inert = Annotated[T, Effect.NONE]
Free = Annotated[T, Effect.RESULTS]
Fixed = Annotated[T, Effect.CHECKPOINT]
Unpairs = Annotated[T, Effect.PAIRING]
Rescores = Annotated[T, Effect.SCORING]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)
