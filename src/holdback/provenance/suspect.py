"""A suspect's weights, in the owner's basis and paired with the owner's matrices."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch
from torch.nn.functional import cosine_similarity

from holdback.attacks.align import Alignment, align
from holdback.defences.weight_marks import Matrix
from holdback.errors import InputError
from holdback.model.architecture import Architecture
from holdback.model.batches import Row
from holdback.model.gguf_file import GgufFile, is_gguf
from holdback.model.opening import Model, open_model
from holdback.model.options import dtype_name
from holdback.model.served import tokens_of
from holdback.model.source import ADAPTER_CONFIG, Source, locate
from holdback.model.tensors import TensorFiles, Tensors
from holdback.model.weights import Checkpoint, Weights

_SAME_LAYER = 0.5
"""The cosine from which a layer is taken for a version of another. Independent layers have about 0."""
_SIGNATURE_VALUES = 2**14


class GgufTensors(Tensors):
    """A GGUF file as tensors of `architecture`. What it lacks, or has in another shape, is zeros."""

    def __init__(self, file: GgufFile, architecture: Architecture) -> None:
        self._file, self._shapes = file, {name: each.shape for name, each in architecture.outline.state_dict().items()}
        outline = architecture.outline
        ends = {id(outline.get_input_embeddings().weight), *map(id, outline.get_output_embeddings().parameters())}
        parameters = dict(outline.named_parameters(remove_duplicate=False))
        self._by_token = {name for name, each in parameters.items() if id(each) in ends}
        found = file.names_for(self.names, architecture.depth)
        if "output.weight" not in file.tensors and "token_embd.weight" in file.tensors:
            found |= {name: "token_embd.weight" for name in self._by_token if name.endswith(".weight")}
        self._found = {name: own for name, own in found.items() if self._fits(name, own)}
        self.is_whole = parameters.keys() <= self._found.keys() and file.setting("block_count") == architecture.depth

    @property
    def names(self) -> list[str]:
        return sorted(self._shapes)

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        tensors = {name: torch.zeros(self._shapes[name]) for name in names}
        for name in tensors.keys() & self._found.keys():
            values = torch.from_numpy(self._file.as_in_transformers(self._found[name]))[: len(tensors[name])]
            tensors[name][: len(values)] = values
        return tensors

    def _fits(self, name: str, own: str) -> bool:
        shape, wanted = tuple(self._file.tensors[own].shape[::-1]), tuple(self._shapes[name])
        if self._file.family == "gpt2" and own.startswith("blk."):
            shape = shape[::-1]
        return shape[1:] == wanted[1:] if name in self._by_token else shape == wanted


@dataclass(frozen=True, eq=False)
class Suspect:
    owner: Model
    weights: Weights
    tokens: Sequence[bytes | None]
    width: int | None
    is_whole: bool = True
    """False for a GGUF file of another shape than the owner's model, which is read in part and cannot be run."""
    notes: tuple[str, ...] = ()
    base_is_assumed: bool = False
    """True for an adapter whose own base is out of reach, and which was applied to the owner's public one."""

    @classmethod
    def open(cls, name: str, owner: Model, public: Sequence[Model] = ()) -> "Suspect":
        if is_gguf(name):
            tensors = GgufTensors(file := GgufFile(name), owner.architecture)
            weights = Checkpoint(owner.architecture, tensors)
            return cls(owner, weights, file.tokens(), file.setting("embedding_length"), tensors.is_whole)
        source, own = locate(name), owner.architecture
        has_code = owner.options.trust_remote_code and "auto_map" in owner.config_json
        if has_code and not source.has_adapter and "auto_map" in source.config_json():
            # A suspect's code is a stranger's, and could read the secret. The owner's code runs its weights instead.
            files = TensorFiles(source.weight_files(allow_pickle=owner.options.allow_pickle))
            return cls(owner, Checkpoint(own, files), tokens_of(owner.tokenizer), own.width)
        options = replace(
            owner.options, dtype=dtype_name(own.dtype), stream=True, trust_remote_code=False, tokenizer=None
        )
        if not source.has_tokenizer():
            home = owner.source if owner.source.has_tokenizer() else owner.weights_source
            options = replace(options, tokenizer=owner.options.tokenizer or str(home.folder))
        try:
            model = open_model(name, options)
        except InputError as error:
            if "--trust-remote-code" not in error.fix:
                raise
            raise InputError(
                error.cause, "A suspect's own code is never run. Serve it, and match its address."
            ) from error
        notes, beneath = model.notes, model.weights_source
        assumed = beneath.folder != source.folder and beneath.name != source.adapter_base()
        if not any(beneath.folder.samefile(each) for each in (source.folder, *(b.source.folder for b in public))):
            _refuse_namesake(source, beneath)
            notes += (f"It is an adapter that names {beneath.name} as its base, so those weights were judged with it.",)
        tokens = tokens_of(model.tokenizer)
        return cls(owner, model.weights, tokens, model.architecture.width, notes=notes, base_is_assumed=assumed)

    @functools.cached_property
    def alignment(self) -> Alignment | None:
        return align(self.weights, self.owner.weights) if self.is_whole else None

    @property
    def aligned(self) -> Weights:
        return self.alignment.published if self.alignment else self.weights

    def equals_the_owner(self) -> bool:
        """In every tensor: a model that was tuned only in its head, norms or experts has its base's other matrices."""
        owner, depth = self.owner.weights, self.owner.architecture.depth
        return depth == self.weights.architecture.depth and any(
            all(_same(owner.layer(index), version.layer(index)) for index in range(depth))
            and _same(owner.shell(), version.shell())
            for version in (self.weights, self.aligned)
        )

    def reads_like_the_owner(self, rows: Sequence[Row]) -> bool:
        own, used = tokens_of(self.owner.tokenizer), {token for row in rows for token in row}
        if max(used) >= min(len(self.tokens), self.weights.architecture.vocabulary_size):
            return False
        return all(own[token] == self.tokens[token] or None in (own[token], self.tokens[token]) for token in used)

    def pairs(self, matrices: Sequence[Matrix]) -> Iterator[tuple[Matrix, torch.Tensor, torch.Tensor]]:
        """Each of the owner's matrices that the suspect has too, in both versions. One layer is held at a time."""
        places = self._places(matrices)
        for index, group in groupby(matrices, lambda matrix: matrix.layer):
            if index not in places:
                continue
            own = self.owner.weights.layer(index).state_dict()
            sources = [self.weights, *([self.aligned] if self.aligned is not self.weights else [])]
            versions = [source.layer(places[index]).state_dict() for source in sources]
            for matrix in group:
                mine = own[matrix.name].float()
                found = [each[matrix.name].float() for each in versions if matrix.name in each]
                if found and found[0].shape == mine.shape and found[0].any():
                    plain, turned = found[0].nan_to_num(0, 0, 0), found[-1].nan_to_num(0, 0, 0)
                    # Fitting an alignment draws any model a little towards the owner's, so it must earn its place.
                    yield matrix, mine, turned if (turned - mine).norm() < 0.7 * (plain - mine).norm() else plain

    def _places(self, matrices: Sequence[Matrix]) -> dict[int, int]:
        """Where each of the owner's layers stands in a suspect that may have dropped or repeated some."""
        depth, their_depth = self.owner.architecture.depth, self.weights.architecture.depth
        places = {index: index for index in range(min(depth, their_depth))}
        if (depth == their_depth and self.is_whole) or self.width != self.owner.architecture.width:
            return places
        own = [_signature(self.owner.weights, index, matrices) for index in range(depth)]
        theirs = [_signature(self.aligned, index, matrices) for index in range(their_depth)]
        best = cosine_similarity(torch.stack(own)[:, None], torch.stack(theirs)[None], dim=2).max(1)
        alike = {index: int(best.indices[index]) for index in range(depth) if best.values[index] >= _SAME_LAYER}
        return alike or places


def _refuse_namesake(adapter: Source, beneath: Source) -> None:
    """A stranger's `./model` would be the owner's own folder here, or a customer's copy, and would accuse them."""
    named = Path(adapter.read_json(ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    if beneath.repository is None and (adapter.repository is not None or not named.is_absolute()):
        raise InputError(
            f"The adapter {adapter.name} names the folder {named} as its base, and here that is {beneath.folder}, "
            "which need not be what it was trained on",
            f"If it is, write its full path into a local copy's {ADAPTER_CONFIG}. If it is public, give it as --base.",
        )


def _same(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    theirs = second.state_dict()
    return all(
        name in theirs and own.shape == theirs[name].shape and torch.allclose(own, theirs[name], rtol=1e-5, atol=1e-7)
        for name, own in first.state_dict().items()
        if not own.is_meta
    )


def _signature(weights: Weights, index: int, matrices: Sequence[Matrix]) -> torch.Tensor:
    tensors, signature = weights.layer(index).state_dict(), torch.zeros(_SIGNATURE_VALUES)
    if name := next((matrix.name for matrix in matrices if matrix.name in tensors), None):
        values = tensors[name].flatten()[:_SIGNATURE_VALUES].nan_to_num(0, 0, 0)
        signature[: len(values)] = values
    return signature
