"""Bundles as the halves of a model, and a public half as a bundle again."""

import functools
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationConfig

from holdback.core.errors import InputError, first_line
from holdback.core.option_groups import LoadOptions
from holdback.model.architecture import Architecture
from holdback.model.internals import Network, quiet
from holdback.model.source import Source
from holdback.model.weights import Weights
from holdback.ship import bundles
from holdback.ship.bundles import CARD_FILE, MANIFEST_FILE, Bundle, read_manifest, write_card, write_manifest
from holdback.ship.halves.cuts import placed_layer, placed_shell
from holdback.ship.halves.private import PrivateHalf
from holdback.ship.halves.public import PrivateLayersCall, public_half


@dataclass(frozen=True)
class JoinedWeights:
    """The whole model, from the weights of both bundles."""

    private: Weights
    public: Weights
    cut: int

    @property
    def architecture(self) -> Architecture:
        return self.private.architecture

    def shell(self) -> Network:
        return self.private.shell()

    def layer(self, index: int) -> nn.Module:
        return (self.private if index < self.cut else self.public).layer(index)


def load_private(bundle: Bundle, options: LoadOptions) -> PrivateHalf:
    weights = bundle.weights(options)
    layers = (placed_layer(weights, index) for index in bundle.manifest.private_layers)
    return PrivateHalf(weights.architecture, placed_shell(weights), layers)


def load_public(bundle: Bundle, weights: Weights, boundary: PrivateLayersCall) -> Network:
    cut, architecture = bundle.manifest.cut, weights.architecture
    layers = (placed_layer(weights, index) for index in range(cut, architecture.depth))
    network = public_half(architecture, placed_shell(weights), cut, layers, boundary)
    read_defaults(network, bundle.source)
    # transformers' own would write a folder that `from_pretrained` completes with random layers.
    network.save_pretrained = functools.partial(_save_pretrained, network, bundle)
    return network


def read_defaults(network: Network, source: Source) -> None:
    """What `from_pretrained` sets besides the weights."""
    network.name_or_path = network.config.name_or_path = str(source.folder)
    if (source.folder / "generation_config.json").is_file():
        try:
            with quiet():
                network.generation_config = GenerationConfig.from_pretrained(source.folder)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"generation_config.json of {source.name} is not valid ({first_line(error)})",
                "Correct it in the original model. A bundle must then be split again.",
            ) from error


def save_public(network: Network, origin: Bundle, folder: Path, sealed_with: str | None = None, **options: Any) -> None:
    """Fill an empty folder with a tuned public bundle. `options` are those of `save_pretrained`."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with quiet():
            type(network).save_pretrained(network, scratch, **options)
        shards = sorted(Path(scratch).glob("*.safetensors"))
        for number, shard in enumerate(shards, 1):
            shard.rename(folder / f"public-{number:05}-of-{len(shards):05}.safetensors")
    origin.copy_auxiliary_files(folder)
    unchecked = () if sealed_with else tuple(name for name in origin.auxiliary_files if name != "config.json")
    manifest = replace(origin.manifest, tuned=True, unchecked_files=unchecked)
    listed = [name for name in bundles.files_in(folder) if name not in unchecked]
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
        names = bundles.files_in(Path(partial))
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
