"""Every recipe key, with its type, its default and what it affects. ``docs/recipe-keys.md`` explains each one."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fpharness.precision.settings import MomentFormat, PrecisionSettings
from fpharness.settings import (
    Count,
    Fixed,
    Free,
    Inert,
    Natural,
    NotNegative,
    Positive,
    Rescores,
    Seed,
    Settings,
    Share,
    Unpairs,
)
from fpharness.translation.data.settings import DataSettings, TokenizerSettings
from fpharness.translation.models.settings import ModelSettings
from fpharness.translation.search.settings import ScoreSettings, SearchSettings

# Pairs of train.* keys that exclude each other. If neither is set, the first gets the value that is listed here.
ALTERNATIVES = {("epochs", "max_updates"): 10, ("batch_sentences", "batch_tokens"): 128}


class TrainSettings(Settings):
    epochs: Free[Count | None] = None
    max_updates: Free[Count | None] = None
    min_updates: Free[Count | None] = None
    batch_sentences: Fixed[Unpairs[Count | None]] = None
    batch_tokens: Fixed[Unpairs[Count | None]] = None
    accumulate: Unpairs[Count] = 1
    max_length: Fixed[Unpairs[Count]] = 128
    label_smoothing: Rescores[Share] = 0.1
    loss_per: Free[Literal["sentence", "token"]] = "sentence"
    log_every: Free[Count] = 50
    probe_every: Free[Natural] = 100
    checkpoint_every: Free[Count] = 1000
    keep_checkpoints: Free[Annotated[int, Field(ge=2)]] = 2
    keep_updates: Inert[tuple[Count, ...]] = ()
    evaluate: Free[bool] = True
    final_test: Inert[bool] = True
    tensorboard: Free[bool] = False
    init_from: Fixed[Unpairs[str | None]] = None
    lora: Fixed[Count | None] = None
    recompute: Free[bool] = False
    nudge: Fixed[Share | None] = None
    ema_decay: Fixed[Share | None] = None
    r_drop: Unpairs[NotNegative | None] = None
    subword_dropout: Unpairs[Share | None] = None
    dropout_masks: Fixed[Unpairs[Literal["hashed", "torch"]]] = "hashed"

    def planned_updates(self, batches_per_epoch: int) -> int:
        min_epochs = -(-(self.min_updates or 0) // batches_per_epoch)  # rounded up
        return self.max_updates or max(self.epochs or 1, min_epochs) * batches_per_epoch

    @model_validator(mode="before")
    @classmethod
    def _one_of_each_pair(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for keys, default in ALTERNATIVES.items():
            given = [key for key in keys if values.get(key) is not None]
            if len(given) == 2:
                raise ValueError(f"give train.{keys[0]} or train.{keys[1]}, not both")
            if not given:
                values = {**values, keys[0]: default}
        return values


class OptimizerSettings(Settings):
    name: Fixed[Literal["adam", "adamw", "lamb", "sgd"]] = "adam"
    lr: Free[Positive] = 2e-3
    betas: Free[tuple[Share, Share]] = (0.9, 0.999)
    eps: Free[Positive | None] = None
    weight_decay: Free[NotNegative | None] = None
    momentum: Free[Share] = 0.9
    moments: Free[MomentFormat] = "fp32"
    bias_correction: Free[bool] = True
    eps_inside_sqrt: Free[bool] = False
    grad_clip: Free[Annotated[float, BeforeValidator(lambda v: math.inf if v == "none" else v), Field(gt=0)]] = 5.0
    norm_type: Free[Annotated[float, Field(ge=1)]] = 2.0
    sam_rho: Free[NotNegative] = 0.0
    sam_interval: Free[Count] = 1
    balance: Free[bool] = False

    @property
    def beyond_torchs_adam(self) -> bool:
        """True if these settings need ``fpharness.Adam``, because ``torch.optim.Adam`` lacks one of them."""
        return self.eps_inside_sqrt or not self.bias_correction or self.moments != "fp32"


class ScheduleSettings(Settings):
    name: Free[Literal["gnmt", "linear", "inverse_sqrt", "constant"]] = "gnmt"
    warmup: Free[Natural | None] = None
    updates: Free[Count | None] = None
    final_lr: Free[Positive | None] = None


class TrainerPrecisionSettings(PrecisionSettings):
    """The shared ``precision.*`` keys, and two for retrying a batch, which only our own training loop can do."""

    on_overflow: Free[Literal["skip", "retry"]] = "skip"
    max_retries: Free[Count] = 30


class ValidationSettings(Settings):
    every: Free[Count | None] = None
    metric: Fixed[
        Annotated[Literal["loss", "bleu", "chrf", "chrf++"], BeforeValidator(lambda name: str(name).lower())]
    ] = "loss"
    patience: Free[Count | None] = None
    average: Free[Count] = 1
    use_last: Free[bool | None] = None
    sentence_losses_every: Inert[Count | None] = None

    @model_validator(mode="after")
    def _one_choice_of_weights(self) -> Self:
        if self.use_last and self.average > 1:
            raise ValueError("give validation.use_last or validation.average, not both")
        return self


class ParallelSettings(Settings):
    strategy: Unpairs[Literal["ddp", "fsdp", "pipeline"]] = "ddp"
    timeout: Free[Positive] = 600.0


class Expectation(Settings):
    """The range of scores that ``reproduce`` checks, and the size and cost that ``recipes`` lists."""

    metric: str = "bleu"
    low: NotNegative | None = None
    high: NotNegative | None = None
    published: NotNegative | None = None
    published_by: str | None = None
    size: str | None = None
    cost: str | None = None


class Recipe(Settings):
    description: Inert[str] = ""
    seed: Fixed[Inert[Seed]] = 1  # inert, so that a report groups the runs that differ only in their seed
    data: DataSettings = DataSettings()
    tokenizer: Fixed[TokenizerSettings] = TokenizerSettings()
    model: Fixed[Unpairs[ModelSettings]] = ModelSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    precision: TrainerPrecisionSettings = TrainerPrecisionSettings()
    validation: ValidationSettings = ValidationSettings()
    search: Rescores[SearchSettings] = SearchSettings()
    score: Rescores[ScoreSettings] = ScoreSettings()
    parallel: ParallelSettings = ParallelSettings()
    expect: Inert[Expectation] = Expectation()

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that the model reads before a source. An empty string stands for a source without a tag."""
        return tuple(dict.fromkeys((*self.data.train_tags, *(self.search.extra_tags or ()))))

    def in_phase(self, index: int) -> Self:
        """Return the recipe for one side of its precision switch. Index 0 is before the switch, and -1 is after."""
        return self.model_copy(update={"precision": self.precision.in_phase(index)})

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        optimizer, plan, strategy = self.optimizer, self.precision.plan, self.parallel.strategy
        mode = plan.masterless or plan.mode
        with_masters = mode.with_masters.name
        adam = optimizer.name in ("adam", "adamw")
        languages = self.tokenizer.model_dump(include={"source_language", "target_language"})
        refusals = {
            f"{mode.name} has no master weights, which {optimizer.name} needs. Use adam or adamw, or {with_masters}": (
                mode.masterless and not adam
            ),
            "optimizer.moments, optimizer.bias_correction and optimizer.eps_inside_sqrt are for adam and adamw only": (
                not adam and optimizer.beyond_torchs_adam
            ),
            "optimizer.balance weighs the loss against its smoothing term, so train.label_smoothing cannot be 0": (
                optimizer.balance and not self.train.label_smoothing
            ),
            "train.r_drop compares two passes with different dropout masks, so model.dropout cannot be 0": (
                bool(self.train.r_drop)
                and not self.model.is_users_class
                and not any(value for key, value in self.model if key.endswith("dropout"))
            ),
            f"SAM and balancing do not work with parallel.strategy = {strategy}. Use ddp": (
                strategy != "ddp" and bool(optimizer.sam_rho or optimizer.balance)
            ),
            f"{mode.name} does not work with parallel.strategy = {strategy}. Use ddp, or {with_masters}": (
                strategy != "ddp" and mode.masterless
            ),
            "parallel.strategy = pipeline cannot split a model class of your own. Use ddp or fsdp": (
                strategy == "pipeline" and self.model.is_users_class
            ),
            "parallel.strategy = pipeline cannot split a pretrained model. Use ddp or fsdp": (
                strategy == "pipeline" and bool(self.model.pretrained)
            ),
            "--lora adapts a pretrained model. Add --pretrained NAME_OR_FOLDER": (
                bool(self.train.lora) and not (self.model.pretrained or self.train.init_from)
            ),
            f"--lora does not work with parallel.strategy = {strategy}. Use ddp": (
                bool(self.train.lora) and strategy != "ddp"
            ),
            "a pretrained model has its own tokenizer, so the only tokenizer.* keys allowed are the two languages": (
                bool(self.model.pretrained) and self.tokenizer != TokenizerSettings(**languages)
            ),
            "tokenizer.source_language and tokenizer.target_language are for a multilingual --pretrained model": (
                not self.model.pretrained and any(languages.values())
            ),
            f"expect.metric is {self.expect.metric}, which is neither bleu, chrf nor in score.metrics": (
                self.expect.metric not in ("bleu", "chrf", *self.score.metrics)
            ),
        }
        for message, applies in refusals.items():
            if applies:
                raise ValueError(message)
        return self
