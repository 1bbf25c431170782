"""Opening a model: find it, refuse what cannot be scored, and check the rest."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from holdback.core.errors import InputError
from holdback.core.option_groups import LoadOptions
from holdback.core.results import ModelSummary
from holdback.model.adapter_files import read_adapter, refuse_other_tensors
from holdback.model.architecture import Architecture
from holdback.model.batches import Row
from holdback.model.beside_adapter import Held, held_by
from holdback.model.check import check_replay
from holdback.model.config import read_tokenizer
from holdback.model.devices import choose_device, dtype_name, free_bytes
from holdback.model.saved import SavedModel
from holdback.model.source import ADAPTER_CONFIG, NeedsConsentError, Source, identity, locate
from holdback.model.stitching import PartCache
from holdback.model.tokenizer_files import take_adapter_settings
from holdback.model.weights import Checkpoint


@dataclass(frozen=True)
class Model:
    source: Source
    weights: Checkpoint
    tokenizer: Any
    parts: PartCache
    options: LoadOptions
    weights_source: Source
    """`source`, or for an adapter the model that it is applied to."""
    config_json: Mapping[str, Any]
    """What config.json must say for `weights.files` to load as this model."""
    notes: tuple[str, ...]
    """What was assumed in opening it."""
    named_by_user: bool = True
    """False for a base that only another model's files name."""

    @property
    def architecture(self) -> Architecture:
        return self.weights.architecture

    @functools.cached_property
    def summary(self) -> ModelSummary:
        architecture = self.architecture
        return ModelSummary(
            name=self.source.name,
            fingerprint=self.weights.files.digest(),
            family=architecture.config.model_type,
            parameters=architecture.parameters,
            layer_parameters=architecture.layer_parameters,
            device=architecture.device.type,
            dtype=dtype_name(architecture.dtype),
            notes=self.notes,
        )

    def row_limit(self, max_tokens: int) -> int:
        return min(max_tokens, self.architecture.context_length or max_tokens)

    def check_rows(self, rows: Iterable[Row]) -> None:
        largest, size = max(max(row) for row in rows), self.architecture.vocabulary_size
        if largest >= size:
            raise InputError(
                f"The tokenizer gives token {largest}, but {self.source.name} has only {size} embeddings",
                "Name the model's own tokenizer with --tokenizer.",
            )


def open_model(name: str, options: LoadOptions, *, parts: PartCache | None = None) -> Model:
    """A whole model or a PEFT adapter, as a folder or a hub name."""
    source = locate(name, with_code=options.trust_remote_code)
    return _open(source, options, parts, with_adapter=source.has_adapter)


def open_base(victim: Model, name: str, *, named_by_user: bool) -> Model:
    """A public model of the same kind. Consent to run code or pickles does not pass to one that a card names."""
    options = replace(victim.options, dtype=dtype_name(victim.architecture.dtype), fallback_base=None)
    # The victim's own weights have been read with that consent already.
    if not named_by_user and name != victim.weights_source.name:
        options = replace(options, trust_remote_code=False, allow_pickle=False)
    source = locate(name, with_code=options.trust_remote_code)
    beneath = source.folder.samefile(victim.weights_source.folder)
    base = _open(source, options, victim.parts, with_adapter=source.has_adapter and not beneath)
    check_can_lend(base, victim, [0])
    return replace(base, named_by_user=named_by_user)


def _open(source: Source, options: LoadOptions, parts: PartCache | None, *, with_adapter: bool) -> Model:
    device = choose_device(options.device)
    if not with_adapter:
        saved = SavedModel(source, options)
    elif source.has_weights():
        saved = _weights_beside_adapter(source, options)
    else:
        saved = _adapter_on_its_base(source, options)
    weights = Checkpoint(saved.architecture, saved.tensors)
    tokenizer = _tokenizer(source, saved.source, options)
    if parts is None:
        room = free_bytes(device) // 2
        fits = weights.architecture.parameters * weights.architecture.dtype.itemsize <= room
        parts = PartCache(room if fits and not options.stream else 0)
    check_replay(weights, parts)
    return Model(source, weights, tokenizer, parts, options, saved.source, saved.config_json, tuple(saved.notes))


def _adapter_on_its_base(source: Source, options: LoadOptions) -> SavedModel:
    adapter = read_adapter(source, allow_pickle=options.allow_pickle)
    refuse_other_tensors(source)
    saved = _base_of(source, options)
    saved.apply(adapter)
    return saved


def _weights_beside_adapter(source: Source, options: LoadOptions) -> SavedModel:
    """The weights are the adapter's base, or have it merged in already. Only the base can show which."""
    saved = SavedModel(source, options)
    try:
        adapter = read_adapter(source, allow_pickle=options.allow_pickle)
        base = _earlier_base(source, options) if _names_itself(source) else _base_of(source, options)
        held = held_by(saved, base.tensors, base.merged_with(adapter))
    except NeedsConsentError:
        raise
    except InputError as error:
        raise _merged_or_not(source, error.cause) from error
    if held is Held.UNKNOWN:
        raise _merged_or_not(source, "they are neither its base's nor those of its merge")
    if held is Held.ALL:
        saved.notes.append("The weights have the adapter beside them merged in, so it was not applied again.")
        return saved
    refuse_other_tensors(source)
    saved.apply(adapter)
    saved.notes.append(f"The weights equal those of {base.source.name}, so the adapter beside them was applied.")
    return saved


def _names_itself(adapter: Source) -> bool:
    if (named := adapter.adapter_base()) is None:
        return False
    if adapter.repository is not None:
        return named == adapter.repository
    return os.path.isdir(named) and adapter.folder.samefile(named)  # noqa: PTH112 (pathlib raises for a long name)


def _earlier_base(adapter: Source, options: LoadOptions) -> SavedModel:
    """A merge that was saved over its base leaves an adapter that names its own folder, so that name shows nothing."""
    if options.fallback_base and identity(options.fallback_base) != identity(adapter.name):
        return SavedModel(locate(options.fallback_base, with_code=options.trust_remote_code), options)
    parents = [name for name in adapter.bases() if identity(name) != identity(adapter.name)]
    if not parents:
        raise InputError("the adapter names this same folder as its base, and no --base was given", "")
    return SavedModel(locate(parents[0]), replace(options, trust_remote_code=False, allow_pickle=False))


def _merged_or_not(source: Source, cause: str) -> InputError:
    return InputError(
        f"{source.name} holds weights and an adapter, and holdback cannot tell if it is merged into them ({cause})",
        f"If it is, move {ADAPTER_CONFIG} away. If not, move the adapter's files to a folder of their own, and name "
        f"the weights' folder as base_model_name_or_path.",
    )


def _base_of(adapter: Source, options: LoadOptions) -> SavedModel:
    """The weights that an adapter applies to."""

    def read(name: str) -> SavedModel:
        base = locate(name, with_code=options.trust_remote_code)
        if base.has_adapter:
            raise InputError(f"{name} holds an adapter itself", "Merge that one first.")
        return SavedModel(base, options)

    named, fallback = adapter.adapter_base(), options.fallback_base
    cause = "it names none"
    if named:
        try:
            return read(named)
        except NeedsConsentError:
            raise
        except InputError as error:
            cause = error.cause
    if not fallback or fallback == named:
        key = "model" if adapter.has_mlx_adapter else "base_model_name_or_path"
        raise InputError(
            f"The base of the adapter {adapter.name} cannot be used: {cause}",
            f"Name its unquantised base as {key} in {ADAPTER_CONFIG}, or with --base.",
        )
    saved = read(fallback)
    saved.notes.append(f"The adapter was applied to {fallback}, since its own base cannot be used: {cause}.")
    return saved


def _tokenizer(source: Source, base: Source, options: LoadOptions) -> Any:
    trusted = options.trust_remote_code
    if options.tokenizer:
        return read_tokenizer(locate(options.tokenizer, with_code=trusted), trust_remote_code=trusted)
    if source is base or source.has_tokenizer():
        return read_tokenizer(source, trust_remote_code=trusted)
    tokenizer = read_tokenizer(base, trust_remote_code=trusted)
    take_adapter_settings(tokenizer, source)
    return tokenizer


def check_can_lend(base: Model, victim: Model, layers: Sequence[int]) -> None:
    def shape(model: Model, index: int) -> object:
        layer = model.architecture.layers(model.architecture.outline)[index]
        return type(layer).__name__, {name: tensor.shape for name, tensor in layer.named_parameters()}

    for index in layers:
        if index >= base.architecture.depth or shape(base, index) != shape(victim, index):
            raise InputError(
                f"{base.source.name} has no layer {index} of the same shape as {victim.source.name}'s",
                "Give --base a model of the same architecture and width, such as the one this was tuned from.",
            )


def share_vocabulary(first: Model, second: Model, rows: Iterable[Row]) -> bool:
    """Whether both models read these rows alike and answer over the same tokens."""
    used = sorted({token for row in rows for token in row})
    if first.architecture.vocabulary_size != second.architecture.vocabulary_size:
        return False
    # Tuned models often rename reserved tokens, so only ordinary ones must match.
    ordinary = [token for token in used if token not in first.tokenizer.added_tokens_decoder]
    return bool(first.tokenizer.convert_ids_to_tokens(ordinary) == second.tokenizer.convert_ids_to_tokens(ordinary))
