"""A model is hardened if what would be published is its public base. That is decided by comparing, with no training.

Tensors are compared as they are stored, since the precision of a run could round a difference away.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch

from holdback.model import internals
from holdback.model.opening import Model
from holdback.results.equality import BaseEquality

_EXAMPLES = 5
_INERT_SETTING = re.compile(
    r"_?name_or_path|architectures|(torch_)?dtype|use_cache|tie_word_embeddings|initializer_range|.*_version"
    r"|(bos|eos|pad)_token_id|.*(dropout|pdrop)|gradient_checkpointing|transformers\.js_config|unsloth_.*"
)
"""These do not change the logits. Any other setting may, and so may carry the owner's work."""


def compare_with_base(victim: Model, base: Model, private_layers: Collection[int]) -> BaseEquality:
    """Of every tensor outside the private layers, buffers and tied weights too, and of the config."""
    layer_of = victim.architecture.layer_of
    public = [name for name in victim.architecture.outline.state_dict() if layer_of(name) not in private_layers]
    private = [name for name in victim.architecture.outline.state_dict() if layer_of(name) in private_layers]
    differing = [*changed_tensors(victim, base, public), *changed_settings(victim, base)]
    # The model itself, saved in another precision or under other names, is no evidence of what is public.
    itself = not differing and next(changed_tensors(victim, base, private), None) is None
    parent = None if base.named_by_user else local_parent(base)
    return BaseEquality(
        base=base.source.name,
        base_fingerprint=(victim if itself else base).summary.fingerprint,
        private_layers=tuple(sorted(private_layers)),
        tensors=len(public),
        differing=len(differing),
        examples=tuple(differing[:_EXAMPLES]),
        also_published=tuple(_also_published(victim, base)),
        unconfirmed_parent=PurePath(parent).name if parent else None,
    )


def hardened_prefix(victim: Model, base: Model) -> BaseEquality | None:
    """For the shortest prefix beyond which all is the base's. None unless that leaves a layer on each side."""
    architecture = victim.architecture

    def place(name: str) -> int:
        return architecture.depth if (layer := architecture.layer_of(name)) is None else layer

    last = next(changed_tensors(victim, base, sorted(architecture.outline.state_dict(), key=place)[::-1]), None)
    if last is None or place(last) >= architecture.depth - 1:
        return None
    equality = compare_with_base(victim, base, range(place(last) + 1))
    return equality if equality.equal else None


def changed_tensors(victim: Model, base: Model, names: Collection[str]) -> Iterator[str]:
    """Those of `names`, which are as in memory, whose stored values are not the base's."""
    mine, theirs = stored_names(victim), stored_names(base)
    for name in names:
        own, other = mine.get(name, []), theirs.get(name, [])
        pairs = zip(own, other, strict=False)
        if len(own) != len(other) or not all(_same(victim.weights.files[a], base.weights.files[b]) for a, b in pairs):
            yield name


def changed_settings(victim: Model, base: Model) -> Iterator[str]:
    mine, theirs = (dict(_settings(model.architecture.config.to_dict())) for model in (victim, base))
    return (f"config.json: {key}" for key in sorted(mine | theirs) if mine.get(key) != theirs.get(key))


def changed_tokens(victim: Model, base: Model) -> dict[int, str]:
    """By id, the tokens that the base's tokenizer lacks, or numbers otherwise."""
    theirs = base.tokenizer.get_vocab()
    return {index: token for token, index in victim.tokenizer.get_vocab().items() if theirs.get(token) != index}


def local_parent(base: Model) -> str | None:
    """What a base in a folder was tuned from. Such a base may be the owner's own earlier fine-tune."""
    # A folder with both weights and an adapter is its own base.
    if base.source.repository is not None or base.source.has_adapter:
        return None
    return next(iter(base.source.bases()), None)


def stored_names(model: Model) -> dict[str, list[str]]:
    """For each tensor in memory, those on disk that fill it. A tied one that is not stored has its partner's."""
    outline, stored = model.architecture.outline, dict[str, list[str]]()
    for on_disk, name in sorted(internals.names_in_memory(outline, model.weights.files.names).items()):
        stored.setdefault(name, []).append(on_disk)
    for pair in internals.ties(outline).items():
        for name, partner in (pair, pair[::-1]):
            if partner in stored:
                stored.setdefault(name, stored[partner])
    return stored


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Bit for bit, in a precision that holds both exactly."""
    if first.shape != second.shape or first.is_floating_point() != second.is_floating_point():
        return False
    wide = torch.promote_types(first.dtype, second.dtype)
    return torch.equal(*(each.to(wide).contiguous().view(-1).view(torch.uint8) for each in (first, second)))


def _settings(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if _INERT_SETTING.fullmatch(str(key)) or value is None:
            continue
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(float(value) if type(value) is int else value, default=str)


def _also_published(victim: Model, base: Model) -> Iterator[str]:
    if parent := local_parent(base):
        yield f"all that this base adds to its own parent {PurePath(parent).name}, which must not be your work"
    if tokens := changed_tokens(victim, base):
        yield f"{len(tokens):,} {'token' if len(tokens) == 1 else 'tokens'} that the base's tokenizer lacks"
    if victim.tokenizer.chat_template not in (None, base.tokenizer.chat_template):
        yield "a chat template that is not the base's, with any system prompt in it"
    mine, theirs = (_generation_settings(model) for model in (victim, base))
    if any(theirs.get(key) != value for key, value in mine.items()):
        yield "generation settings that are not the base's"


def _generation_settings(model: Model) -> dict[str, str]:
    name = "generation_config.json"
    sources = [source for source in (model.source, model.weights_source) if (source.folder / name).is_file()]
    found = dict(_settings(sources[0].read_json(name))) if sources else {}
    return {key: value for key, value in found.items() if not key.startswith(("_", "output_"))}
