"""Bundles as the halves of a model, and a public half as a bundle again."""

import functools
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from holdback.deployment.bundles import writing
from holdback.deployment.bundles.auxiliary_files import read_defaults
from holdback.deployment.bundles.card import CARD_FILE, write_card
from holdback.deployment.bundles.manifest import MANIFEST_FILE, read_manifest, write_manifest
from holdback.deployment.bundles.opening import Bundle
from holdback.deployment.halves.cuts import placed_layer, placed_shell
from holdback.deployment.halves.private import PrivateHalf
from holdback.deployment.halves.public import Boundary, public_half
from holdback.errors import InputError
from holdback.model.internals import Network, quiet
from holdback.model.options import LoadOptions
from holdback.model.weights import Weights


def load_private(bundle: Bundle, options: LoadOptions) -> PrivateHalf:
    weights = bundle.weights(options)
    layers = (placed_layer(weights, index) for index in bundle.manifest.private_layers)
    return PrivateHalf(weights.architecture, placed_shell(weights), layers)


def load_public(bundle: Bundle, weights: Weights, boundary: Boundary) -> Network:
    cut, architecture = bundle.manifest.cut, weights.architecture
    layers = (placed_layer(weights, index) for index in range(cut, architecture.depth))
    network = public_half(architecture, placed_shell(weights), cut, layers, boundary)
    read_defaults(network, bundle.source)
    # transformers' own would write a folder that `from_pretrained` completes with random layers.
    network.save_pretrained = functools.partial(_save_pretrained, network, bundle)
    return network


def save_public(network: Network, origin: Bundle, folder: Path, sealed_with: str | None = None, **options: Any) -> None:
    """Fill an empty folder with a tuned public bundle. `options` are those of `save_pretrained`."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with quiet():
            type(network).save_pretrained(network, scratch, **options)
        shards = sorted(Path(scratch).glob("*.safetensors"))
        for shard, name in zip(shards, writing.shard_names("public", len(shards)), strict=True):
            shard.rename(folder / name)
    writing.copy_files(origin.source.folder, origin.companions, folder)
    unchecked = () if sealed_with else tuple(name for name in origin.companions if name != "config.json")
    manifest = replace(origin.manifest, tuned=True, unchecked_files=unchecked)
    listed = [name for name in writing.files_in(folder) if name not in unchecked]
    write_card(folder, manifest)
    write_manifest(folder, manifest, listed, sealed_with)


def _save_pretrained(
    network: Network, origin: Bundle, save_directory: str | os.PathLike[str], is_main_process: bool = True, **more: Any
) -> None:
    """Write a tuned public bundle. The folder may hold other files, as a trainer's does, but no other model."""
    if more.get("push_to_hub"):
        raise InputError("A public half cannot be pushed while it is saved", "Save it, then upload the folder.")
    if not is_main_process:
        return
    target = Path(save_directory)
    replaces_its_like = (target / MANIFEST_FILE).is_file() and _is_tuned_from(target, origin)
    if not replaces_its_like and (any(target.glob("*.safetensors")) or any(target.glob("pytorch_model*"))):
        raise InputError(f"{target} holds other weights, which are never overwritten", "Save into another folder.")
    target.mkdir(parents=True, exist_ok=True)
    options = {name: more[name] for name in ("state_dict", "max_shard_size") if name in more}
    with tempfile.TemporaryDirectory(dir=target, prefix=".partial-") as partial:
        save_public(network, origin, Path(partial), **options)
        names = writing.files_in(Path(partial))
        for name in sorted(names, key=lambda name: name == MANIFEST_FILE):
            if name != CARD_FILE or not (target / name).exists():
                (target / name).parent.mkdir(exist_ok=True)
                Path(partial, name).replace(target / name)
    for old in target.glob("public-*.safetensors"):
        if old.name not in names:
            old.unlink()


def _is_tuned_from(folder: Path, origin: Bundle) -> bool:
    found = read_manifest(folder / MANIFEST_FILE)
    return (found.kind, found.tuned, found.split_id) == ("public", True, origin.manifest.split_id)
