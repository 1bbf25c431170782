"""Opening a model: find it, refuse what cannot be scored, and check the rest."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from holdback.errors import InputError
from holdback.model.architecture import Architecture
from holdback.model.batches import Row
from holdback.model.check import check_replay
from holdback.model.config import read_config, read_tokenizer
from holdback.model.options import LoadOptions, choose_device, choose_dtype, dtype_name, free_bytes
from holdback.model.source import Source, locate
from holdback.model.stitching import PartCache
from holdback.model.tensors import TensorFiles
from holdback.model.weights import Checkpoint
from holdback.results.common import ModelSummary


@dataclass(frozen=True)
class Model:
    source: Source
    weights: Checkpoint
    tokenizer: Any
    parts: PartCache
    options: LoadOptions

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
    device = choose_device(options.device)
    trusted = options.trust_remote_code
    source = locate(name, with_code=trusted)
    config = read_config(source, trust_remote_code=trusted)
    dtype = choose_dtype(options.dtype, device, config.dtype)
    architecture = Architecture(name, config, device=device, dtype=dtype, trust_remote_code=trusted)
    weights = Checkpoint(architecture, TensorFiles(source.weight_files(allow_pickle=options.allow_pickle)))
    tokenizer_source = locate(options.tokenizer, with_code=trusted) if options.tokenizer else source
    tokenizer = read_tokenizer(tokenizer_source, trust_remote_code=trusted)
    if parts is None:
        room = free_bytes(device) // 2
        fits = architecture.parameters * dtype.itemsize <= room
        parts = PartCache(room if fits and not options.stream else 0)
    check_replay(weights, parts)
    return Model(source, weights, tokenizer, parts, options)


def open_relative(victim: Model, name: str, *, named_by_user: bool) -> Model:
    """A public model of the same kind. Consent to run code or pickles does not pass to one that a card names."""
    options = replace(victim.options, dtype=dtype_name(victim.architecture.dtype))
    if not named_by_user:
        options = replace(options, trust_remote_code=False, allow_pickle=False)
    relative = open_model(name, options, parts=victim.parts)
    check_can_lend(relative, victim, [0])
    return relative


def check_can_lend(relative: Model, victim: Model, layers: Sequence[int]) -> None:
    def shape(model: Model, index: int) -> object:
        layer = model.architecture.layers(model.architecture.outline)[index]
        return type(layer).__name__, {name: tensor.shape for name, tensor in layer.named_parameters()}

    for index in layers:
        if index >= relative.architecture.depth or shape(relative, index) != shape(victim, index):
            raise InputError(
                f"{relative.source.name} has no layer {index} of the same shape as {victim.source.name}'s",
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
