"""`split` writes one checkpoint as a public and a private bundle, and `join` puts them together again."""

import itertools
import json
import re
import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from holdback.core.codec import to_json
from holdback.core.disk import require_room
from holdback.core.errors import InputError, LeakError
from holdback.core.files import ignore_in_git, write_text
from holdback.core.options import command_line
from holdback.core.results import Result, Versions
from holdback.core.run import Run
from holdback.core.words import layer_ranges
from holdback.decide import policy
from holdback.decide.assessment import Assessment
from holdback.decide.plan.result import private_layers, read_plan
from holdback.defences.defence import PrivateLayers, PublicWeights
from holdback.model import folders
from holdback.model.bases import Base
from holdback.model.config import read_tokenizer
from holdback.model.internals import names_in_memory
from holdback.model.opening import Model, open_model
from holdback.model.source import Source
from holdback.model.tensors import TensorFiles, Tensors
from holdback.ship import bundles
from holdback.ship.bundles import (
    CARD_FILE,
    MANIFEST_FILE,
    Bundle,
    Kind,
    Manifest,
    describe,
    open_bundle,
    with_progress,
    write_manifest,
)
from holdback.ship.halves.cuts import check_cut, cut_of
from holdback.ship.serve.preflight import read_verified, threat_to
from holdback.ship.split.comparing import compare_with_bases
from holdback.ship.split.leaks import refuse_leaks
from holdback.ship.split.options import JoinOptions, SplitOptions
from holdback.ship.split.own_settings import own_settings, withhold_own_settings
from holdback.ship.split.result import JoinResult, OwnSetting, SplitResult

_TOKENIZER_FILE = re.compile(r"(tokenizer|vocab|merges|special_tokens_map|added_tokens).*|.*\.(jinja|model|tiktoken)")
"""One tokenizer can be saved in several ways, so it is compared as it loads."""
_JOINED_CARD = "The two halves of a split, joined. **It holds the private layers, so do not publish it.**"


@dataclass(frozen=True)
class _Sides:
    """Names as on disk. The shell is on both sides."""

    public: list[str]
    private: list[str]
    guarded: list[str]
    """The private layers' parameters, and those of their buffers that the config does not give away."""


def split_model(options: SplitOptions, run: Run) -> SplitResult:
    out, progress = run.folder("split"), run.progress
    progress.note(f"Opening {options.model}")
    model = open_model(options.model, replace(options.loading.with_base(options.base), stream=True))
    defence = PrivateLayers(private_layers(options.private, options.plan, model.summary))
    cut = cut_of(defence.private)
    evidence: list[Result] = [read_verified(folder, model.summary, defence.private) for folder in options.verified]
    evidence += [read_plan(options.plan)] if options.plan else []
    manifest = Manifest(
        kind="public",
        model=replace(model.summary, name=bundles.public_name(model.source), notes=()),
        config_sha256=bundles.checksum(model.weights_source.folder / "config.json"),
        private_layers=defence.private,
    )
    kept_public, kept_private = _written_before(out, model, manifest)
    comparison = compare_with_bases(model, options.base, defence.private, evidence, progress)
    public_base = comparison.public_base
    manifest = replace(manifest, base_status=comparison.status)
    if kept_private and kept_private.manifest.base_status == "named":
        manifest = replace(manifest, base_status="named")
    if comparison.base and comparison.equality:
        equality = replace(comparison.equality, base=bundles.public_name(comparison.base.source))
        manifest = replace(manifest, base_equality=equality)
    progress.note("Checking the halves against the whole model")
    difference = check_cut(defence.deployed(model.weights), cut)
    sides = _sides(model, defence.public(model.weights))
    # What is handed over cannot be taken back, so as in `check` no attack passes a model whose base is unknown.
    threat = replace(threat_to(manifest), is_gate=True)
    assessment = policy.assess(threat, evidence, comparison.equalities)
    hosted = policy.assess(replace(threat, deployment="hosted"), evidence, comparison.equalities)
    if not options.accept_leak and (objection := policy.objection_to_publishing(hosted, assessment)):
        raise _refusal(objection, options, out / "public" if kept_public else None)

    def write(folder: Path, kind: Kind, names: Sequence[str]) -> Tensors:
        tensors = folders.stream(model.weights.files, names)
        shown = bundles.with_progress(tensors, len(names), f"Writing the {kind} bundle", progress)
        shards = folders.write_shards(shown, folder, options.shard_mib * 2**20, kind)
        folders.write_auxiliary_files(model, folder)
        if kind == "public" and not options.publish_settings:
            withhold_own_settings(folder, model, public_base)
        return TensorFiles(shards)

    unwritten = [*(() if kept_private else sides.private), *(() if kept_public else sides.public)]
    require_room(out, sum(model.weights.files[name].nbytes for name in unwritten))
    secret = kept_private.manifest.secret if kept_private else secrets.token_hex(32)
    if kept_private is None:
        with folders.appearing_whole(out / "private", mode=0o700) as folder:
            write(folder, "private", sides.private)
            listed = bundles.files_in(folder)
            ignore_in_git(folder)
            write_manifest(folder, replace(manifest, kind="private", secret=secret), listed, None)
    else:
        ignore_in_git(out / "private")
        _record_base(kept_private, manifest)
    own = own_settings(out / "private", model, public_base)
    if kept_public is None:
        with folders.appearing_whole(out / "public") as folder:
            shortest_run = refuse_leaks(write(folder, "public", sides.public), model.weights.files, sides.guarded)
            listed = bundles.files_in(folder)
            bundles.write_card(folder, manifest)
            write_manifest(folder, manifest, listed, secret)
    else:
        _refuse_other_settings(kept_public, model, public_base, own if options.publish_settings else ())
        shortest_run = refuse_leaks(kept_public.tensors, model.weights.files, sides.guarded)
        _record_base(kept_public, manifest)

    return SplitResult(
        command=options.command("split"),
        versions=Versions.installed(),
        not_tried=("attacks: split runs none itself; `holdback check` does", *comparison.not_compared),
        settings=options.settings(),
        model=model.summary,
        private_layers=defence.private,
        public=bundles.describe(out / "public"),
        private=bundles.describe(out / "private"),
        logit_difference=difference,
        shortest_run_found=shortest_run,
        base_equality=comparison.equality,
        assessment=assessment,
        hosted_assessment=hosted,
        own_settings=own,
    )


def _refusal(objection: Assessment, options: SplitOptions, written_before: Path | None) -> LeakError:
    state = "Nothing was written."
    if written_before:
        state = f"Do not publish {written_before}, which an earlier run wrote."
    layers = layer_ranges(objection.private_layers)
    bases = options.base.changed()
    check = command_line("check", options.model, deployment="hosted", private=layers, **bases)
    if objection.verdict == "leaks":
        fix = "Harden the model or publish no layer"
    elif any(each.name == "public-base" for each in objection.requirements):
        fix = "Settle which base is public"
    else:
        fix = f"Harden the model, or give --verified a run of `{check}` that holds"
    return LeakError(objection.reason, f"{state} {fix}. To publish it as it is, pass --accept-leak.")


def _refuse_other_settings(kept: Bundle, model: Model, base: Base | None, wanted: tuple[OwnSetting, ...]) -> None:
    """A public bundle that is there already is not changed, since it may have been handed out."""
    if own_settings(kept.source.folder, model, base) != wanted:
        fault = "lacks" if wanted else "shows"
        raise InputError(
            f"{kept.source.name} {fault} your own chat template or settings",
            "Delete it and run the same command again, or choose another --out.",
        )


def _sides(model: Model, published: PublicWeights) -> _Sides:
    """Public is only what the architecture places in a part that is published. Anything unknown stays private."""
    architecture, files = model.architecture, model.weights.files
    expected = architecture.outline.state_dict()
    sides = _Sides([], [], [])
    for on_disk, name in names_in_memory(architecture.outline, files.names).items():
        if name not in expected:
            sides.private.append(on_disk)
        elif (layer := architecture.layer_of(name)) is None:
            sides.private.append(on_disk)
            sides.public.extend([on_disk] if published.has_shell else [])
        elif layer not in published.private:
            sides.public.append(on_disk)
        else:
            sides.private.append(on_disk)
            if not _follows_from_config(files[on_disk], expected[name]):
                sides.guarded.append(on_disk)
    return sides


def _follows_from_config(stored: torch.Tensor, built: torch.Tensor) -> bool:
    """Such as a rotary table, which every layer repeats. A model without weights still has its buffers."""
    if built.is_meta or built.shape != stored.shape:
        return False
    return torch.allclose(stored.float(), built.float(), rtol=0.01, atol=1e-7)


def _written_before(out: Path, model: Model, manifest: Manifest) -> tuple[Bundle | None, Bundle | None]:
    """The halves of this very split are kept, so that a run which was killed can go on, or be assessed again."""

    def half(kind: Kind) -> Bundle | None:
        if ((path := out / kind) / MANIFEST_FILE).is_file():
            found = bundles.read_manifest(path / MANIFEST_FILE)
            if (found.kind, found.split_id, found.tuned) == (kind, manifest.split_id, False):
                return bundles.open_bundle(str(path), kind)
        folders.refuse_to_overwrite(path)
        return None

    public, private = half("public"), half("private")
    if private is not None and (changed := _changed_file(private, model)):
        raise InputError(
            f"The model's {changed} is not the one in {out / 'private'}, and a bundle is never changed",
            "Choose another --out, or delete both bundles if neither is in use.",
        )
    if public is not None:
        fix = "Delete it and run the same command again, or choose another --out."
        if private is None or not public.is_sealed_by(private):
            raise InputError(f"{out / 'public'} was made with a private bundle that is not beside it", fix)
        if public.source.config_json().get("_name_or_path"):
            raise InputError(f"{out / 'public'} names the model's own folder in its config.json", fix)
    return public, private


def _changed_file(kept: Bundle, model: Model) -> str | None:
    """The split's id covers the weights and the config. The template, tokenizer, settings and code may change too."""
    with tempfile.TemporaryDirectory() as name:
        fresh = Path(name)
        folders.write_auxiliary_files(model, fresh)
        for file in sorted({*bundles.files_in(fresh), *kept.auxiliary_files}):
            if not _TOKENIZER_FILE.fullmatch(file) and _content(fresh / file) != _content(kept.source.folder / file):
                return file
        now = read_tokenizer(Source(name, fresh), trust_remote_code=model.options.trust_remote_code)
    before = kept.tokenizer(model.options)
    if now.chat_template != before.chat_template:
        return "chat template"
    return None if _behaviour(now) == _behaviour(before) else "tokenizer"


def _behaviour(tokenizer: Any) -> object:
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return rules, tokenizer.special_tokens_map, tokenizer.init_kwargs.get("default_system_prompt")


def _content(path: Path) -> object:
    if not path.is_file():
        return None
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        return path.read_bytes()


def _record_base(kept: Bundle, new: Manifest) -> None:
    """Leaves a card that the owner has added to as it is."""
    old, folder = kept.manifest, kept.source.folder
    if new.base_status == "unknown" or (new.base_equality is None and old.base_status == "named"):
        return
    if (updated := replace(old, base_status=new.base_status, base_equality=new.base_equality)) != old:
        card = folder / CARD_FILE
        if card.is_file() and card.read_bytes().strip().endswith(bundles.card_text(old).strip().encode()):
            bundles.write_card(folder, updated)
        write_text(folder / MANIFEST_FILE, to_json(updated))


def join_bundles(options: JoinOptions, run: Run) -> JoinResult:
    out, progress = run.folder("join"), run.progress
    folders.refuse_to_overwrite(target := out / "model")
    progress.note("Checking the bundles")
    public, private = open_bundle(options.public, "public"), open_bundle(options.private, "private")
    public.require_same_split(private)
    if public.manifest.tuned:
        raise InputError(
            f"{options.public} was tuned, so it cannot give back the original",
            "Give the public bundle that `split` wrote.",
        )
    ours, theirs = private.tensors, public.tensors
    later = sorted({*theirs.names} - {*ours.names})
    require_room(out, sum(ours[name].nbytes for name in ours.names) + sum(theirs[name].nbytes for name in later))
    with folders.appearing_whole(target, mode=0o700) as folder:
        ignore_in_git(folder)
        tensors = itertools.chain(folders.stream(ours), folders.stream(theirs, later))
        shown = with_progress(tensors, len(ours.names) + len(later), "Writing the model", progress)
        shards = folders.write_shards(shown, folder, options.shard_mib * 2**20)
        if TensorFiles(shards).digest() != private.manifest.model.fingerprint:
            raise InputError(
                f"The tensors of {options.public} and {options.private} are not those of the model that was split",
                "Give the two bundles as `split` wrote them.",
            )
        private.copy_auxiliary_files(folder)
        folders.write_index(folder, shards)
        if equality := private.manifest.base_equality:
            # Without a card, later commands would take the model for one with no known base.
            folders.write_card(folder, _JOINED_CARD, library="transformers", bases=[equality.base])
    return JoinResult(
        command=options.command("join"),
        versions=Versions.installed(),
        not_tried=(),
        settings=options.settings(),
        model=private.manifest.model,
        private_layers=private.manifest.private_layers,
        joined=describe(target),
    )
