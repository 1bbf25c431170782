"""What a customer's copy of the weights is: whose mark it carries, and whether it is the owner's model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from holdback.core.errors import InputError
from holdback.core.option_groups import BaseOptions
from holdback.core.progress import Progress
from holdback.decide.release.result import CopyEvidence, Likeness
from holdback.model.gguf_file import is_gguf
from holdback.model.opening import Model
from holdback.model.source import locate
from holdback.trace.marks.evidence import MarkTest, find_mark
from holdback.trace.marks.patterns import Pattern, Secret, built_in_rows
from holdback.trace.marks.weights import layer_matrices, rms
from holdback.trace.match.ancestors import Ancestors, find_controls
from holdback.trace.match.comparison import WeightComparison
from holdback.trace.match.decision import decide_from_weights
from holdback.trace.match.suspect import Suspect, open_suspect

_ROUNDING = 2**-6
"""Of a weight. It allows for saving twice in bfloat16, and for the stamp, which moves a weight by one step of that."""
_FIT_ERROR = 1e-3
"""Of a matrix's RMS. The mark's strength is fitted, and not known exactly."""
_HARMLESS_ENDINGS = (".model", ".model.v3", ".model.v7", ".spm", ".png", ".jpg", ".pdf", ".DS_Store")
"""Of the binary files that a model's folder usually has besides its weights."""


def examine_copy(
    path: str, customer: str, owner: Model, names: Sequence[str], secret: Secret, base: BaseOptions, progress: Progress
) -> CopyEvidence:
    """`names` are all the customers whose marks are looked for. `owner` must be open in float32."""
    if not Path(path).exists():
        return CopyEvidence(likeness="unreadable", problem=f"There is nothing at {path}")
    progress.note(f"Opening {path}")
    try:
        suspect = open_suspect(path, owner)
        is_quantised = is_gguf(path) or "quantization_config" in locate(path).config_json()
        ancestors = Ancestors("not_named", (), "", None)
        if is_quantised:
            # Quantising changes every weight, so such a copy is known only by holding the change from the bases.
            ancestors = find_controls(owner, base, built_in_rows(owner, 256), progress)
        comparison = WeightComparison(suspect, ancestors, secret, progress)
        tests = [MarkTest("weights", None, tuple(comparison.mark_terms))]
        marks = tuple(find_mark(tests, secret, name, len(names)) for name in names)
        # A copy with another customer's mark is still this model, and is reported for the mark alone.
        marked_for = next((mark.customer for mark in marks if mark.found), customer)
        likeness: Likeness = "other"
        if _is_the_model(suspect, Pattern(secret, marked_for)):
            likeness = "same"
        elif is_quantised and decide_from_weights(comparison.evidence()).origin == "yours":
            likeness = "quantised"
        return CopyEvidence(likeness=likeness, marks=marks, other_weights=_other_weights(path, owner))
    except InputError as error:
        return CopyEvidence(likeness="unreadable", problem=error.cause)


def _is_the_model(suspect: Suspect, pattern: Pattern) -> bool:
    """A mark follows from the secret and the name alone, so a copy of last month's model has the same one."""
    own, theirs = suspect.owner.weights, suspect.weights
    if theirs is None or theirs.architecture.depth != own.architecture.depth:
        return False
    matrices = layer_matrices(own)
    for index in range(own.architecture.depth):
        labels = {matrix.name: matrix.label for matrix in matrices if matrix.layer == index}
        if not _equal_but_for_mark(own.layer(index), theirs.layer(index), labels, pattern):
            return False
    return _equal_but_for_mark(own.shell(), theirs.shell(), {}, pattern)


def _equal_but_for_mark(own: nn.Module, theirs: nn.Module, labels: Mapping[str, str], pattern: Pattern) -> bool:
    their_tensors = theirs.state_dict()
    for name, tensor in own.state_dict().items():
        if tensor.is_meta or not tensor.numel():
            continue
        if name not in their_tensors or their_tensors[name].shape != tensor.shape:
            return False
        original, found = tensor.float().cpu(), their_tensors[name].float().cpu()
        expected = original
        if name in labels:
            mark = pattern.rows(labels[name], range(len(original)), original.shape[1]) * (original != 0)
            strength = ((found - original) * mark).sum() / mark.square().sum().clamp(min=1)
            expected = original + strength * mark
        allowed = _ROUNDING * torch.maximum(original.abs(), expected.abs()) + _FIT_ERROR * rms(original.flatten())
        if not ((found - expected).abs() <= allowed).all():
            return False
    return True


def _other_weights(path: str, owner: Model) -> tuple[str, ...]:
    if not Path(path).is_dir():
        return ()
    source = locate(path)
    read = source.weight_files(allow_pickle=owner.options.allow_pickle) if source.has_weights() else []
    return untested_files(Path(path), read)


def untested_files(folder: Path, tested: Iterable[Path]) -> tuple[str, ...]:
    """The customer gets the whole folder, so unmarked weights in it would undo the mark, under any name or packed."""
    known = {file.resolve() for file in tested}
    found = []
    for root, folders, files in os.walk(folder):
        found += [Path(root, name) for name in folders if Path(root, name).is_symlink()]
        for file in (Path(root, name) for name in files if not name.endswith(_HARMLESS_ENDINGS)):
            if file.is_file() and file.resolve() not in known and _is_binary(file):
                found.append(file)
    return tuple(sorted(str(each.relative_to(folder)) for each in found))


def _is_binary(file: Path) -> bool:
    with file.open("rb") as opened:
        return b"\0" in opened.read(2**16)
