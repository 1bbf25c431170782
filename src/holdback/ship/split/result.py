"""The results of `split`, `join` and `tune`."""

from dataclasses import dataclass
from typing import Literal

from holdback.core.results import DataSummary, ModelSummary, Result
from holdback.decide.assessment import Assessment
from holdback.defences.records import BaseEquality

OwnSetting = Literal["chat-template", "generation-settings", "tokenizer-settings", "config-settings"]


@dataclass(frozen=True, kw_only=True)
class Written:
    """A folder of weights that a run wrote."""

    folder: str
    """Relative to the run folder."""
    tensors: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class SplitResult(Result):
    kind: Literal["split"] = "split"
    model: ModelSummary
    private_layers: tuple[int, ...]
    public: Written
    private: Written
    logit_difference: float
    """The largest, between the halves together and the whole model, on the batch that the cut was checked with."""
    shortest_run_found: int | None = None
    """The read-back finds this many consecutive private values inside any public tensor."""
    base_equality: BaseEquality | None = None
    assessment: Assessment | None = None
    """Of serving hidden states, from the plan and the runs that were given."""
    hosted_assessment: Assessment | None = None
    """The same of publishing the public bundle and serving answers alone."""
    own_settings: tuple[OwnSetting, ...] = ()
    """What the model has beside its weights, and no public base does. Only `--publish-settings` publishes it."""


@dataclass(frozen=True, kw_only=True)
class JoinResult(Result):
    kind: Literal["join"] = "join"
    model: ModelSummary
    """The written tensors have this fingerprint."""
    private_layers: tuple[int, ...]
    joined: Written


@dataclass(frozen=True, kw_only=True)
class TuneResult(Result):
    kind: Literal["tune"] = "tune"
    model: ModelSummary
    """The model that was tuned, or split."""
    private_layers: tuple[int, ...]
    """Empty for a model that was not split."""
    tuned: Written
    trained_parameters: int
    learning_rate: float
    training_rows: int
    training_tokens: int
    """In one epoch."""
    fetched_tokens: int
    """What this run asked of the private half, padding included. States that were stored already cost nothing."""
    held_out_rows: int
    loss_before: float
    """On the held-out rows' answers, in nats per token."""
    losses: tuple[float, ...]
    """The same after each epoch. The weights are those of the last."""
    data: tuple[DataSummary, ...]
