"""A model is hardened if what would be published is its public base. That is decided by comparing, with no training."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from holdback.core.errors import InputError
from holdback.defences.records import BaseEquality
from holdback.model.bases import Base, changed_tensors
from holdback.model.config import read_tokenizer
from holdback.model.folders import own_code
from holdback.model.opening import Model

_EXAMPLES = 5
_INERT_SETTING = re.compile(
    r"_?name_or_path|architectures|(torch_)?dtype|use_cache|tie_word_embeddings|initializer_range|.*_version"
    r"|(bos|eos|pad)_token_id|.*(dropout|pdrop)|gradient_checkpointing|transformers\.js_config|unsloth_.*"
)
"""These do not change the logits. Any other setting may, and so may carry the owner's work."""


def compare_with_base(victim: Model, base: Base, private_layers: Collection[int]) -> BaseEquality:
    """Of every tensor outside the private layers, buffers and tied weights too, of the config, and of any code."""
    layer_of = victim.architecture.layer_of
    public = [name for name in victim.architecture.outline.state_dict() if layer_of(name) not in private_layers]
    private = [name for name in victim.architecture.outline.state_dict() if layer_of(name) in private_layers]
    differing = [*changed_tensors(victim, base, public), *changed_settings(victim, base), *_changed_code(victim, base)]
    # The model itself, saved in another precision or under other names, is no evidence of what is public.
    itself = not differing and next(changed_tensors(victim, base, private), None) is None
    parent = None if base.is_public else next(iter(base.source.parents()), None)
    return BaseEquality(
        base=base.source.name,
        base_fingerprint=(victim if itself else base).summary.fingerprint,
        private_layers=tuple(sorted(private_layers)),
        tensors=len(public),
        differing=len(differing),
        examples=tuple(differing[:_EXAMPLES]),
        also_published=tuple(_also_published(victim, base)),
        unconfirmed_parent=PurePath(parent).name if parent else None,
        public=base.ancestor.public,
        ground=base.ancestor.ground,
    )


def hardened_prefix(victim: Model, base: Base) -> BaseEquality | None:
    """For the shortest prefix beyond which all is the base's. None unless that leaves a layer on each side."""
    architecture = victim.architecture

    def place(name: str) -> int:
        return architecture.depth if (layer := architecture.layer_of(name)) is None else layer

    last = next(changed_tensors(victim, base, sorted(architecture.outline.state_dict(), key=place)[::-1]), None)
    if last is None or place(last) >= architecture.depth - 1:
        return None
    equality = compare_with_base(victim, base, range(place(last) + 1))
    return equality if equality.equal else None


def nearest(equalities: Iterable[BaseEquality | None]) -> BaseEquality | None:
    """The comparison that decides: with a public base where there is one, and among those the closest.

    A base that is equal and may be public comes before one that differs, unless the owner has said what is public.
    """
    found = [each for each in equalities if each is not None]
    public = [each for each in found if each.public == "yes"]
    choices = [each for each in public if each.equal]
    if not choices and all(each.ground != "owner" for each in found):
        choices = [each for each in found if each.equal and each.public == "unknown"]
    return min(choices or public or found, key=lambda each: (each.differing, len(each.private_layers)), default=None)


def changed_settings(victim: Model, base: Model) -> Iterator[str]:
    mine, theirs = (dict(_settings(model.architecture.config.to_dict())) for model in (victim, base))
    return (f"config.json: {key}" for key in sorted(mine | theirs) if mine.get(key) != theirs.get(key))


def changed_tokens(victim: Model, base: Model) -> dict[int, str]:
    """By id, the tokens that the base's tokenizer lacks, or numbers otherwise."""
    theirs = base.tokenizer.get_vocab()
    return {index: token for token, index in victim.tokenizer.get_vocab().items() if theirs.get(token) != index}


def own_tokenizer(base: Model) -> Any:
    """The one in the base's files, or None. With `--tokenizer`, `base.tokenizer` is the owner's."""
    if base.options.tokenizer is None:
        return base.tokenizer
    source = base.source if base.source.has_tokenizer() else base.weights_source
    try:
        return read_tokenizer(source, trust_remote_code=base.options.trust_remote_code)
    except InputError:
        return None


def _changed_code(victim: Model, base: Model) -> Iterator[str]:
    """A model's own Python files are published with its layers."""
    for path in own_code(victim):
        theirs = [source.folder / path.name for source in (base.source, base.weights_source)]
        if not any(each.is_file() and each.read_bytes() == path.read_bytes() for each in theirs):
            yield path.name


def _settings(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if _INERT_SETTING.fullmatch(str(key)) or value is None:
            continue
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(float(value) if type(value) is int else value, default=str)


def _also_published(victim: Model, base: Model) -> Iterator[str]:
    if (tokenizer := own_tokenizer(base)) is None:
        yield "a tokenizer, which the base lacks"
    elif tokens := changed_tokens(victim, replace(base, tokenizer=tokenizer)):
        yield f"{len(tokens):,} {'token' if len(tokens) == 1 else 'tokens'} that the base's tokenizer lacks"
