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
_NEVER_LOGIT = -1e4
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
        self._under = under
        self._over = over
        self._replaced = set(over.names)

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
            raise _not_tuned(given)
        self.tuned = given if differs else None
        self._new_tokens = changed_tokens(given, self.base)
        # The embedding is published, so it cannot grow. Without room for all new tokens, the base's tokenizer is kept.
        self._loses_tokens = any(token >= self.base.architecture.vocabulary_size for token in self._new_tokens)
        self.refuse_lost_tokens(
            self._new_tokens_in_every_text(), "Its chat template, or its mark for the start or end of a text,"
        )

    def _new_tokens_in_every_text(self) -> list[int]:
        tokenizer = self.given.tokenizer
        ends = (tokenizer.bos_token_id, tokenizer.eos_token_id)
        template = str(tokenizer.chat_template or "")
        return [index for index, token in self._new_tokens.items() if index in ends or token in template]

    def is_lost(self, token: int) -> bool:
        """Whether the hardened model will be unable to read this token of the fine-tune."""
        if token >= self.base.architecture.vocabulary_size:
            return True
        return self._loses_tokens and token in self._new_tokens

    def refuse_lost_tokens(self, tokens: Iterable[int], user: str) -> None:
        for token in tokens:
            if self.is_lost(token):
                raise InputError(
                    f"{self.given.source.name} added tokens that the base has no embedding for, and one would publish "
                    f"your work. {user} uses {self.given.tokenizer.convert_ids_to_tokens(token)!r}",
                    _TOKENS_FIX,
                )

    @functools.cached_property
    def teacher_head(self) -> Head:
        """The fine-tune's, over the base's vocabulary. It gives next to nothing to rows that it lacks."""
        head = read_head(self.given.architecture, self.given.parts.shell(self.given.weights))
        head = head.in_precision(head.weight.dtype)
        size = len(self.base.architecture.outline.get_output_embeddings().weight)
        lacking = size - len(head.weight)
        if lacking == 0:
            return head
        bias = head.weight.new_zeros(len(head.weight)) if head.bias is None else head.bias
        if lacking < 0:
            return replace(head, weight=head.weight[:size].clone(), bias=bias[:size].clone())
        weight = torch.cat([head.weight, head.weight.mean(0).expand(lacking, -1)])
        return replace(head, weight=weight, bias=torch.cat([bias, bias.new_full((lacking,), _NEVER_LOGIT)]))

    def left_behind(self) -> list[str]:
        """What the fine-tune changed outside its layers, as sentences."""
        if self.tuned is None:
            return []
        architecture = self.tuned.architecture
        shell = [name for name in architecture.outline.state_dict() if architecture.layer_of(name) is None]
        changed = [*changed_tensors(self.tuned, self.base, shell), *changed_settings(self.tuned, self.base)]
        tokens = [repr(token) for _, token in sorted(self._new_tokens.items())]
        notes = []
        if changed:
            notes.append(
                f"The fine-tune also changed {_listed(changed)}. That would be published, so the hardened model has "
                "the base's, and the gain kept counts what this loses."
            )
        if self._loses_tokens:
            notes.append(
                f"The base has no room for the added tokens, which were dropped: {_listed(tokens)}. The "
                "generation settings may name them, so those are the base's too."
            )
        elif tokens:
            notes.append(
                "The added tokens keep the base's rows of the embedding and the head, so the hardened model may "
                f"read them but seldom write them: {_listed(tokens)}."
            )
        return notes

    def as_stored(self, start: Weights, count: int, trained: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The first layers of `start`, with `trained` in place, under the base's names and in its precision.

        These are the only tensors of a hardened model that are not read from the base's files.
        """
        outline = self.base.architecture.outline
        stored = stored_names(self.base)
        tensors = {}
        for index in range(count):
            layer = start.layer(index).state_dict(prefix=f"{start.architecture.layers_path}.{index}.")
            for name, untrained in layer.items():
                if name not in stored:
                    continue
                value = trained.get(name, untrained)
                parts = [value]
                # Fused experts, for example, are one tensor in memory and several on disk.
                if internals.is_converted(outline, stored[name][0]):
                    parts = [part for _, part in sorted(internals.as_on_disk(outline, {name: value}).items())]
                for on_disk, part in zip(stored[name], parts, strict=True):
                    tensors[on_disk] = part.to(self.base.weights.files[on_disk].dtype, copy=True)
        return tensors

    def with_prefix(self, path: Path) -> Checkpoint:
        """The hardened model exactly as it is written, given a file of `as_stored` tensors."""
        return Checkpoint(self.base.architecture, _Overlay(self.base.weights.files, TensorFiles([path])))

    def write(self, weights: Checkpoint, count: int, target: Path, shard_bytes: int) -> None:
        base = self.base
        # Other commands must find the base from any working folder.
        name = base.source.name if base.source.repository else str(base.source.folder.resolve())
        layers = range(count)
        given_base = f" --base {shlex.quote(name)}" if base.ancestor.ground == "owner" else ""
        card = _CARD.format(
            base=name.replace("`", "'"), layers=name_layers(layers), ranges=layer_ranges(layers), given=given_base
        )
        tensors = folders.stream(weights.files)
        files = self._files_to_write()
        folders.write_model(files, target, tensors, card=card, bases=[name], shard_bytes=shard_bytes, mode=0o700)
        ignore_in_git(target)

    def _files_to_write(self) -> Model:
        """The base's config, with the fine-tune's tokenizer and generation settings where they fit it."""
        config = dict(self.base.config_json)
        for key in ("bos_token_id", "eos_token_id"):
            if key in self.given.config_json:
                config[key] = self.given.config_json[key]
        if not self._loses_tokens:
            return replace(self.base, source=self.given.source, tokenizer=self.given.tokenizer, config_json=config)
        tokenizer = copy.deepcopy(self.base.tokenizer)
        for name in ("chat_template", "bos_token", "eos_token"):
            setattr(tokenizer, name, getattr(self.given.tokenizer, name))
        return replace(self.base, tokenizer=tokenizer, config_json=config)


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


def _not_tuned(model: Model) -> InputError:
    return InputError(
        f"{model.source.name} has the weights of its base, so there is no fine-tune to move",
        "To tune it now, add --from-base and --data.",
    )


def _no_public_base(model: Model, bases: Bases) -> InputError:
    """Taking an owner's own fine-tune for the public base would publish it, with a clean verdict."""
    name = model.source.name
    if bases.ancestry.ancestors and bases.ancestry.ancestors[0].ground == "itself":
        return _not_tuned(model)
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
