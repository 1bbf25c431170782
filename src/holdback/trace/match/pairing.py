"""Finding each of the owner's matrices in a suspect, however the suspect stores it.

A matrix is a set of *units*: its rows or columns that are as long as the model is wide. Fusing matrices, cutting them
apart, transposing or renaming them, and reordering their heads all leave each unit as it was. So a matrix that is not
under its own name is looked for unit by unit, with no table of families.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Protocol

import torch
from torch.nn.functional import cosine_similarity, normalize

from holdback.model.architecture import Architecture
from holdback.model.weights import Weights

_SHORTEST_SIDE = 16
"""A narrower matrix, such as a router, is too small to say anything."""
_STACK_UNITS = 4096
"""How many of a stack of experts' units stand for it."""
_SAME_UNIT = 0.7
"""The cosine from which a unit is taken for a version of another. The best of many unrelated ones stays below it."""
_MOST_UNITS, _NEARLY_ALL_UNITS = 0.9, 0.98
_MARKEDLY_NEARER = 0.7
_OTHER_SCALE = 0.1
_PROBES, _SKETCH_COLUMNS, _CHUNK_VALUES = 32, 256, 2**25
_EMBEDDING_TOKENS = 16_384


class Matrices(Protocol):
    """A model's layers as bare tensors, under any names."""

    @property
    def depth(self) -> int: ...

    @property
    def width(self) -> int: ...

    def layer(self, index: int) -> Mapping[str, torch.Tensor]: ...

    def embedding(self) -> torch.Tensor: ...


@dataclass(frozen=True)
class MatricesOf:
    weights: Weights

    @property
    def depth(self) -> int:
        return self.weights.architecture.depth

    @property
    def width(self) -> int:
        return self.weights.architecture.width

    def layer(self, index: int) -> Mapping[str, torch.Tensor]:
        return self.weights.layer(index).state_dict()

    def embedding(self) -> torch.Tensor:
        weight: torch.Tensor = self.weights.shell().get_input_embeddings().weight.data
        return weight


@dataclass(frozen=True)
class Place:
    """One of the owner's matrices, or a stack of experts."""

    layer: int
    name: str
    size: int


@dataclass(frozen=True, kw_only=True)
class Pair:
    place: Place
    own: torch.Tensor
    theirs: torch.Tensor | None
    """None if its units were looked for and not found."""
    rearranged: bool = False
    among_others: bool = False
    """The suspect's layer holds more than the owner's does, such as a LoRA that was not merged."""


def places_in(architecture: Architecture) -> list[Place]:
    return [
        Place(index, name, parameter.numel())
        for index, layer in enumerate(architecture.layers(architecture.outline))
        for name, parameter in sorted(layer.named_parameters())
        if parameter.dim() > 1 and min(parameter.shape[-2:]) >= _SHORTEST_SIDE
    ]


def as_matrix(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """A matrix as it is, and of a stack of experts some units from each."""
    if tensor.dim() > 2:
        units = (tensor if tensor.shape[-1] == width else tensor.transpose(-1, -2)).flatten(0, -2)
        tensor = units[:: -(-len(units) // _STACK_UNITS)]
    return tensor.float().nan_to_num(0, 0, 0)


def pair_up(owner: Matrices, places: Sequence[Place], stored: Matrices, aligned: Matrices | None) -> Iterator[Pair]:
    """A pair for each matrix that could be compared. One layer is held at a time.

    `aligned` is the suspect with its permutations, scalings and rotations undone.
    """
    if stored.width != owner.width:
        return
    layers = _pair_layers(owner, places, aligned or stored)
    for index, group in groupby(places, lambda place: place.layer):
        if index not in layers:
            continue
        own = owner.layer(index)
        versions = [_Layer(each.layer(layers[index]), owner.width) for each in (stored, aligned) if each]
        among_others = versions[0].size > _Layer(own, owner.width).size
        for place in group:
            if pair := _pair(place, own[place.name], versions, owner.width):
                yield replace(pair, theirs=_at_scale(pair.own, pair.theirs), among_others=among_others)


def _at_scale(own: torch.Tensor, theirs: torch.Tensor | None) -> torch.Tensor | None:
    """A factor may have been moved into a matrix. Left there, it would shrink the owner's change with the rest."""
    if theirs is None or not theirs.any():
        return theirs
    factor = float(own.norm() / theirs.norm())
    return theirs if abs(factor - 1) < _OTHER_SCALE else _nearest(own, [theirs, factor * theirs])


def _pair(place: Place, tensor: torch.Tensor, versions: Sequence["_Layer"], width: int) -> Pair | None:
    own = as_matrix(tensor, width)
    theirs = _nearest(own, (version.named(place.name, tensor.shape) for version in versions))
    if theirs is not None and _is_in_place(own, theirs):
        return Pair(place=place, own=own, theirs=theirs)
    if width not in own.shape:
        return None if theirs is None else Pair(place=place, own=own, theirs=theirs)
    best = _nearest(own, [theirs, *(version.assemble(own) for version in versions)])
    return Pair(place=place, own=own, theirs=best, rearranged=best is not theirs)


def _nearest(own: torch.Tensor, candidates: Iterable[torch.Tensor | None]) -> torch.Tensor | None:
    """Any fitting draws a model a little towards the owner's, so a later candidate must be markedly nearer."""
    best = None
    for candidate in candidates:
        if candidate is None:
            continue
        if best is None or (candidate - own).norm() < _MARKEDLY_NEARER * (best - own).norm():
            best = candidate
    return best


def _is_in_place(own: torch.Tensor, theirs: torch.Tensor) -> bool:
    return min(_share_alike(own, theirs), _share_alike(own.T, theirs.T)) >= _NEARLY_ALL_UNITS


def _share_alike(own: torch.Tensor, theirs: torch.Tensor) -> float:
    """Of the rows that are not all zeros."""
    alike = cosine_similarity(own, theirs, dim=1)[own.any(1)] >= _SAME_UNIT
    return float(alike.double().mean())


class _Layer:
    """One of the suspect's layers."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], width: int) -> None:
        self._tensors, self._width = tensors, width

    @property
    def size(self) -> int:
        """The values in its matrices and stacks. Old checkpoints also hold an attention mask, with four axes."""
        tensors = self._tensors.values()
        return sum(each.numel() for each in tensors if each.dim() < 4 and each.squeeze().dim() > 1)

    def named(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape or not tensor.any():
            return None
        return as_matrix(tensor, self._width)

    def assemble(self, own: torch.Tensor) -> torch.Tensor | None:
        """This layer's version of a matrix, put together from units wherever they are."""
        if own.shape[1] == self._width and (rows := self._find(own)) is not None:
            return rows
        if own.shape[0] == self._width and (columns := self._find(own.T)) is not None:
            return columns.T
        return None

    def likeness(self, probes: torch.Tensor) -> torch.Tensor:
        """For each of these sketches, the cosine with the most similar unit here."""
        best = torch.zeros(len(probes))
        for _, sketches in self._groups:
            best = best.maximum((probes @ sketches.T).amax(1))
        return best

    @functools.cached_property
    def _groups(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor's units and their sketches. A square matrix's units may be its rows or its columns."""
        groups = []
        for tensor in self._tensors.values():
            if tensor.dim() < 2 or not tensor.is_floating_point() or not tensor.numel():
                continue
            if tensor.shape[-1] == self._width:
                groups.append(tensor.flatten(0, -2))
            if tensor.shape[-2] == self._width:
                groups.append(tensor.transpose(-1, -2).flatten(0, -2))
        return [(units, _sketch(units)) for units in groups]

    def _find(self, wanted: torch.Tensor) -> torch.Tensor | None:
        # A few units show cheaply whether the whole search is worth making.
        if self.likeness(_probes(wanted)).median() < _SAME_UNIT:
            return None
        sketches = _sketch(wanted)
        found, best = torch.zeros_like(wanted), torch.zeros(len(wanted))
        for units, theirs in self._groups:
            # Most tensors hold none of the units. One that holds a thousandth of them shows among a thousand.
            if (sketches[:: max(1, len(sketches) // 1024)] @ theirs.T).max() < _SAME_UNIT:
                continue
            nearest = [(some @ theirs.T).max(1) for some in sketches.split(max(1, _CHUNK_VALUES // len(theirs)))]
            cosines, at = torch.cat([each.values for each in nearest]), torch.cat([each.indices for each in nearest])
            better = cosines > best
            found[better] = units[at[better]].float().nan_to_num(0, 0, 0)
            best = best.maximum(cosines)
        return found if _share_alike(wanted, found) >= _MOST_UNITS else None


def _sketch(units: torch.Tensor) -> torch.Tensor:
    """Enough of each unit to recognise it, at length 1."""
    step = max(1, units.shape[1] // _SKETCH_COLUMNS)
    return normalize(units[:, ::step].float().nan_to_num(0, 0, 0))


def _probes(units: torch.Tensor) -> torch.Tensor:
    return _sketch(units[torch.linspace(0, len(units) - 1, _PROBES).long()])


def _pair_layers(owner: Matrices, places: Sequence[Place], suspect: Matrices) -> dict[int, int]:
    """Where each of the owner's layers stands in a suspect that may have dropped or repeated some."""
    in_order = {index: min(index, suspect.depth - 1) for index in range(owner.depth)}
    if suspect.depth == owner.depth:
        return in_order
    probes = {}
    for index, group in groupby(places, lambda place: place.layer):
        tensors = owner.layer(index)
        matrices = (as_matrix(tensors[place.name], owner.width) for place in group)
        if (matrix := next((each for each in matrices if owner.width in each.shape), None)) is not None:
            probes[index] = _probes(matrix if matrix.shape[1] == owner.width else matrix.T)
    if not probes:
        return in_order
    every = torch.cat(list(probes.values()))
    by_layer = [_Layer(suspect.layer(index), owner.width).likeness(every) for index in range(suspect.depth)]
    best = torch.stack(by_layer, 1).unflatten(0, (len(probes), _PROBES)).median(1).values.max(1)
    found = {index: int(best.indices[at]) for at, index in enumerate(probes) if best.values[at] >= _SAME_UNIT}
    return found or in_order


def ends_of(weights: Weights) -> list[torch.Tensor]:
    """The embedding and the head, with a row for each token."""
    shell = weights.shell()
    return [end.weight.data for end in (shell.get_input_embeddings(), shell.get_output_embeddings())]


def shared_tokens(own: Sequence[bytes | None], theirs: Sequence[bytes | None]) -> dict[int, int]:
    """From the owner's id of each token that both have to the suspect's."""
    their_ids = {token: index for index, token in enumerate(theirs) if token is not None}
    shared = {}
    for index, token in enumerate(own):
        if token in their_ids:
            # A vocabulary may hold the same bytes twice.
            shared[index] = index if index < len(theirs) and theirs[index] == token else their_ids[token]
    return shared


def embedding_fit(
    own: torch.Tensor, own_tokens: Sequence[bytes | None], theirs: torch.Tensor, their_tokens: Sequence[bytes | None]
) -> float | None:
    """How much of the narrower embedding a linear map of the other explains, on tokens that the map was not fitted to.

    It is near 1 for a copy that was rotated, narrowed or widened. None if the two share too few tokens to tell.
    """
    shared = list(shared_tokens(own_tokens[: len(own)], their_tokens[: len(theirs)]).items())
    widest = max(own.shape[1], theirs.shape[1])
    shared = shared[: max(_EMBEDDING_TOKENS, 4 * widest)]
    if len(shared) < 2 * widest:
        return None
    rows = (own[[index for index, _ in shared]], theirs[[index for _, index in shared]])
    narrow, wide = sorted((each.float().nan_to_num(0, 0, 0) for each in rows), key=lambda each: each.shape[1])
    narrow, wide = narrow - narrow.mean(0), wide - wide.mean(0)
    if not narrow.any() or not wide.any():
        return None
    tested = torch.arange(len(shared)) % 8 == 0
    gram = (wide[~tested].T @ wide[~tested]).double()
    ridge = 1e-5 * gram.diagonal().mean() * torch.eye(len(gram))
    mapping = torch.linalg.solve(gram + ridge, (wide[~tested].T @ narrow[~tested]).double()).float()
    misses = narrow[tested] - wide[tested] @ mapping
    return max(0.0, 1 - float(misses.square().sum() / narrow[tested].square().sum()))
