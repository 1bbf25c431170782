"""A fine-tune and its base, and the base with other first layers: in memory, as stored tensors, and as a folder."""

import copy
import functools
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from holdback.core.ancestry import unconfirmed
from holdback.core.errors import InputError
from holdback.core.files import ignore_in_git
from holdback.core.progress import Progress
from holdback.core.words import layer_ranges, name_layers
from holdback.defences.hardened import changed_settings, changed_tokens
from holdback.model import folders, internals
from holdback.model.architecture import Architecture
from holdback.model.bases import Base, Bases, base_to_tune, changed_tensors, open_bases, stored_names
from holdback.model.head import Head, read_head
from holdback.model.internals import Network
from holdback.model.opening import Model, check_can_lend, open_model
from holdback.model.tensors import TensorFiles, Tensors
from holdback.model.weights import Checkpoint, Weights
from holdback.ship.harden.options import HardenOptions

_BASE_FIX = "Give --base the public model that this one was tuned from."
_VOUCH_FIX = "Its later layers would be published. Give --base a model that anyone can download, or your copy of one."
_TOKENS_FIX = (
    "Tune with the base's own tokens, for example by `holdback harden BASE --from-base`, or keep the whole model "
    "behind an API."
)
_CARD = """
# A hardened fine-tune of `{base}`

All that was tuned is in {layers}. Every other tensor is the base's, byte for byte. **Do not publish this folder.**
Split it, and publish the public bundle alone:

```sh
holdback split THIS_FOLDER --private {ranges}{given}
```

A customer who is sent the private layers' hidden states can still copy those layers. `holdback verify` measures what
that costs.
"""


@dataclass(frozen=True, eq=False)
class Transplant:
    """The base with the donor's first layers."""

    base: Weights
    donor: Weights
    count: int

    @property
    def architecture(self) -> Architecture:
        return self.base.architecture

    def shell(self) -> Network:
        return self.base.shell()

    def layer(self, index: int) -> nn.Module:
        # Built by the base, since the donor's config may differ.
        layer = self.base.layer(index)
        if index < self.count:
            layer.load_state_dict(self.donor.layer(index).state_dict())
        return layer


class _Overlay(Tensors):
    def __init__(self, under: Tensors, over: Tensors) -> None:
        self._under, self._over, self._replaced = under, over, set(over.names)

    @property
    def names(self) -> list[str]:
        return self._under.names

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: (self._over if name in self._replaced else self._under)[name] for name in names}


class ModelPair:
    """`tuned` is None for an owner who has not tuned yet."""

    def __init__(self, options: HardenOptions, progress: Progress) -> None:
        progress.note(f"Opening {options.model}")
        # Training needs the memory, so neither model is kept in it.
        self.given = given = open_model(options.model, replace(options.loading.with_base(options.base), stream=True))
        self.base = _public_base(given, options, progress)
        differs = any(changed_tensors(given, self.base, given.architecture.outline.state_dict()))
        if not (differs or options.from_base):
            raise InputError(
                f"{given.source.name} has the weights of its base, so there is no fine-tune to move",
                "To tune it now, add --from-base and --data.",
            )
        self.tuned = given if differs else None
        self._new_tokens = changed_tokens(given, self.base)
        self._loses_tokens = max(self._new_tokens, default=0) >= self.base.architecture.vocabulary_size
        ends, template = (given.tokenizer.bos_token_id, given.tokenizer.eos_token_id), given.tokenizer.chat_template
        used = (index for index, token in self._new_tokens.items() if index in ends or token in str(template or ""))
        self.refuse_lost_tokens(used, "Its chat template, or its mark for the start or end of a text,")

    def is_lost(self, token: int) -> bool:
        """The embedding is published, so it cannot grow. Without room for them, the base's tokenizer is kept."""
        return token >= self.base.architecture.vocabulary_size or (self._loses_tokens and token in self._new_tokens)

    def refuse_lost_tokens(self, tokens: Iterable[int], user: str) -> None:
        if (token := next(filter(self.is_lost, tokens), None)) is not None:
            raise InputError(
                f"{self.given.source.name} added tokens that the base has no embedding for, and one would publish "
                f"your work. {user} uses {self.given.tokenizer.convert_ids_to_tokens(token)!r}",
                _TOKENS_FIX,
            )

    @functools.cached_property
    def teacher_head(self) -> Head:
        """The fine-tune's, over the base's vocabulary. It gives next to nothing to rows that it lacks."""
        head = read_head(self.given.architecture, self.given.parts.shell(self.given.weights))
        head, size = (
            head.in_precision(head.weight.dtype),
            len(self.base.architecture.outline.get_output_embeddings().weight),
        )
        if (lacking := size - len(head.weight)) == 0:
            return head
        bias = head.weight.new_zeros(len(head.weight)) if head.bias is None else head.bias
        weight = torch.cat([head.weight[:size], head.weight.mean(0).expand(max(0, lacking), -1)])
        return replace(head, weight=weight, bias=nn.functional.pad(bias, (0, lacking), value=-1e4))

    def left_behind(self) -> list[str]:
        if self.tuned is None:
            return []
        architecture, notes = self.tuned.architecture, []
        shell = [name for name in architecture.outline.state_dict() if architecture.layer_of(name) is None]
        if changed := [*changed_tensors(self.tuned, self.base, shell), *changed_settings(self.tuned, self.base)]:
            notes.append(
                f"The fine-tune also changed {_listed(changed)}. That would be published, so the hardened model has "
                "the base's, and the gain kept counts what this loses."
            )
        if tokens := [repr(token) for _, token in sorted(self._new_tokens.items())]:
            notes.append(
                f"The base has no room for the added tokens, which were dropped: {_listed(tokens)}. The "
                "generation settings may name them, so those are the base's too."
                if self._loses_tokens
                else f"The added tokens keep the base's rows of the embedding and the head, so the hardened model may "
                f"read them but seldom write them: {_listed(tokens)}."
            )
        return notes

    def as_stored(self, start: Weights, count: int, trained: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The first layers of `start`, with `trained` in place, under the base's names and in its precision."""
        outline, files, stored = self.base.architecture.outline, self.base.weights.files, stored_names(self.base)
        tensors = {}
        for index in range(count):
            layer = start.layer(index).state_dict(prefix=f"{start.architecture.layers_path}.{index}.")
            for name, value in ((name, trained.get(name, own)) for name, own in layer.items() if name in stored):
                parts = [value]
                if internals.is_converted(outline, stored[name][0]):
                    parts = [part for _, part in sorted(internals.as_on_disk(outline, {name: value}).items())]
                for on_disk, part in zip(stored[name], parts, strict=True):
                    tensors[on_disk] = part.to(files[on_disk].dtype, copy=True)
        return tensors

    def with_prefix(self, path: Path) -> Checkpoint:
        """The hardened model exactly as it is written, given a file of `as_stored` tensors."""
        return Checkpoint(self.base.architecture, _Overlay(self.base.weights.files, TensorFiles([path])))

    def write(self, weights: Checkpoint, count: int, target: Path, shard_bytes: int) -> None:
        """The base's config, with the fine-tune's tokenizer and generation settings where they fit it."""
        given, base = self.given, self.base
        special = {key: value for key, value in given.config_json.items() if key.endswith("os_token_id")}
        like = replace(
            base, source=given.source, tokenizer=given.tokenizer, config_json={**base.config_json, **special}
        )
        if self._loses_tokens:
            like = replace(like, source=base.source, tokenizer=copy.deepcopy(base.tokenizer))
            for name in ("chat_template", "bos_token", "eos_token"):
                setattr(like.tokenizer, name, getattr(given.tokenizer, name))
        # Other commands must find the base from any working folder.
        name = base.source.name if base.source.repository else str(base.source.folder.resolve())
        layers = range(count)
        given_base = f" --base {shlex.quote(name)}" if base.ancestor.ground == "owner" else ""
        card = _CARD.format(
            base=name.replace("`", "'"), layers=name_layers(layers), ranges=layer_ranges(layers), given=given_base
        )
        tensors = folders.stream(weights.files)
        folders.write_model(like, target, tensors, card=card, bases=[name], shard_bytes=shard_bytes, mode=0o700)
        ignore_in_git(target)


def _public_base(model: Model, options: HardenOptions, progress: Progress) -> Base:
    """The layers that will be published: those of `--base`, or else of the nearest public ancestor that fits."""
    # With --tokenizer for the base too, tokens that it lacks would go unseen.
    own_tokenizer = replace(model, options=replace(model.options, tokenizer=None))
    if options.from_base:
        base = base_to_tune(own_tokenizer if options.base.names else model, options.base.first)
        if not base.is_public:
            raise InputError(
                f"With --from-base the model is the base, and {unconfirmed(base.source.name, base.ancestor.ground)}",
                _VOUCH_FIX,
            )
        _check_is_base(model, base)
        return base
    bases = open_bases(own_tokenizer, options.base.names, note=progress.note)
    candidates = bases.public[:1] if options.base.names else bases.public
    if not candidates:
        raise _no_public_base(model, bases)
    misfits = []
    for base in candidates:
        try:
            _check_is_base(model, base)
        except InputError as error:
            misfits.append(error)
        else:
            progress.note(f"Hardening against {base.source.name}: {base.ancestor.why}")
            return base
    raise misfits[0]


def _no_public_base(model: Model, bases: Bases) -> InputError:
    """Taking an owner's own fine-tune for the public base would publish it, with a clean verdict."""
    name = model.source.name
    if bases.ancestry.ancestors and bases.ancestry.ancestors[0].ground == "itself":
        return InputError(
            f"{name} has the weights of its base, so there is no fine-tune to move",
            "To tune it now, add --from-base and --data.",
        )
    if bases.opened:
        nearest = bases.opened[0].ancestor
        return InputError(f"{name} cannot be hardened, as {unconfirmed(nearest.name, nearest.ground)}", _VOUCH_FIX)
    if bases.gaps:
        return InputError(f"{name} cannot be hardened, as {bases.gaps[0]}", _BASE_FIX)
    return InputError(
        f"The files of {name} name no public base, and only a fine-tune of one can be hardened",
        "Name it with --base. A model trained from scratch has none: publish no layer, and deploy it as `api`.",
    )


def _check_is_base(model: Model, base: Model) -> None:
    if (theirs := base.architecture.depth) != model.architecture.depth:
        raise InputError(f"{base.source.name} has {theirs} layers, not {model.architecture.depth}", _BASE_FIX)
    check_can_lend(base, model, range(theirs))
    if changed_tokens(model, base).keys() - model.tokenizer.added_tokens_decoder.keys():
        raise InputError(f"{base.source.name} has another vocabulary than {model.source.name}", _BASE_FIX)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")
