"""Bundles: the folders that hold half of a model, or an adapter for one.

A manifest says which split a bundle belongs to, and every file is checked against it before any is used.
"""

import hashlib
import hmac
import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import huggingface_hub as hub

from holdback.core.ancestry import BaseStatus
from holdback.core.codec import decode, to_json
from holdback.core.errors import InputError, first_line
from holdback.core.files import write_text
from holdback.core.option_groups import LoadOptions
from holdback.core.progress import Progress
from holdback.core.results import FORMAT_VERSION, ModelSummary, check_format
from holdback.core.words import name_layers
from holdback.defences.records import BaseEquality
from holdback.model import folders
from holdback.model.architecture import Architecture
from holdback.model.config import read_config, read_tokenizer
from holdback.model.devices import choose_device, choose_dtype
from holdback.model.source import Source, locate
from holdback.model.tensors import TensorFiles
from holdback.model.weights import Checkpoint
from holdback.ship.split.result import Written

MANIFEST_FILE, CARD_FILE = "holdback.json", "README.md"
Kind = Literal["public", "private", "adapter"]
_NAMES: dict[Kind, str] = {"public": "a public bundle", "private": "a private bundle", "adapter": "an adapter"}
_LARGEST_BYTES = 16 * 2**20
_CARD = """\
# `{name}`: the {tuned}public layers

This folder holds a `{family}` model of {depth} layers without its {private}, which its owner runs for you on a
server. Ask the owner for the server's address and an API key. `from_pretrained` cannot load this folder; holdback can.
{base}
```python
import holdback
from transformers import AutoTokenizer

model = holdback.load("THIS_FOLDER", "https://SERVER", api_key="KEY")
tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER")
output = model.generate(**tokenizer("Once upon a time", return_tensors="pt"), max_new_tokens=40)
print(tokenizer.decode(output[0]))
```

`model` is an ordinary transformers model. To fine-tune it on your own examples:

```sh
HOLDBACK_API_KEY=KEY holdback tune THIS_FOLDER --url https://SERVER --data examples.jsonl --lora 16
```

**The server sees every token that the model reads or writes, training data included**, and counts each against your
key's quota. Your tuned weights stay with you.
"""


@dataclass(frozen=True, kw_only=True)
class File:
    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    kind: Kind
    model: ModelSummary
    config_sha256: str
    private_layers: tuple[int, ...]
    tuned: bool = False
    base: str | None = None
    """In an adapter alone: the `tuning_id` of the public bundle that it was trained on."""
    files: tuple[File, ...] = ()
    unchecked_files: tuple[str, ...] = ()
    """Tokenizer files and the like in a bundle that `save_pretrained` wrote: trainers save those again."""
    secret: str | None = None
    """In a private bundle alone: the key that seals what the owner makes."""
    seal: str | None = None
    """Shows that these very files were made by someone who holds the private bundle."""
    base_status: BaseStatus = "unknown"
    base_equality: BaseEquality | None = None
    """How the public tensors that `split` wrote compare with the public base."""

    @property
    def cut(self) -> int:
        return len(self.private_layers)

    @property
    def split_id(self) -> str:
        """The same for both halves and all that is tuned from them. The model's name and sharding do not count."""
        return hashlib.sha256(f"{self.model.fingerprint} {self.config_sha256} {self.cut}".encode()).hexdigest()

    @property
    def tuning_id(self) -> str | None:
        """Tells tuned bundles of one split apart. None for the weights that `split` wrote."""
        return hashlib.sha256(" ".join(file.sha256 for file in self.files).encode()).hexdigest() if self.tuned else None

    def seal_with(self, secret: str) -> str:
        content = [self.kind, self.split_id, self.tuned, self.base, self.unchecked_files, [*map(astuple, self.files)]]
        return hmac.new(secret.encode(), json.dumps(content).encode(), "sha256").hexdigest()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, manifest: Manifest, names: Iterable[str], sealed_with: str | None) -> Manifest:
    """List the files of these names. This is the last file written, so a folder with a manifest is whole."""
    files = (File(name=name, bytes=(folder / name).stat().st_size, sha256=checksum(folder / name)) for name in names)
    manifest = replace(manifest, files=tuple(sorted(files, key=astuple)), seal=None)
    if manifest.tuned:
        manifest = replace(manifest, base_equality=None)
    if sealed_with is not None:
        manifest = replace(manifest, seal=manifest.seal_with(sealed_with))
    write_text(folder / MANIFEST_FILE, to_json(manifest))
    return manifest


def read_manifest(path: Path) -> Manifest:
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size <= _LARGEST_BYTES else None
        version = content.get("format_version") if isinstance(content, dict) else None
        if type(version) is not int:
            raise ValueError("it has no format_version")
        check_format(path, version)
        manifest = decode(Manifest, content)
        _check(manifest)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error})", "Copy or download the bundle again.") from error
    return manifest


def _check(manifest: Manifest) -> None:
    if manifest.private_layers != tuple(range(manifest.cut)) or not 0 < manifest.cut <= manifest.model.depth:
        raise ValueError("private_layers is not a prefix of the model")
    if (manifest.kind == "private") != (manifest.secret is not None):
        raise ValueError("a private bundle has a secret, and no other has")
    for name in (*(file.name for file in manifest.files), *manifest.unchecked_files):
        if name.startswith("/") or ".." in name.split("/") or not name.isprintable() or set(name) & set("\\:"):
            raise ValueError("it lists a file outside its folder")


@dataclass(frozen=True)
class Bundle:
    source: Source
    manifest: Manifest

    @property
    def tensors(self) -> TensorFiles:
        return TensorFiles([self.source.folder / file.name for file in self.manifest.files if _is_shard(file.name)])

    @property
    def auxiliary_files(self) -> list[str]:
        """The files other than weights: config, tokenizer and licence."""
        unchecked = [name for name in self.manifest.unchecked_files if (self.source.folder / name).is_file()]
        return [name for name in (*(file.name for file in self.manifest.files), *unchecked) if not _is_shard(name)]

    def weights(self, options: LoadOptions) -> Checkpoint:
        """Asking it for a layer of the other half is an error."""
        device, trusted = choose_device(options.device), options.trust_remote_code
        config = read_config(self.source, trust_remote_code=trusted)
        dtype = choose_dtype(options.dtype, device, config.dtype)
        architecture = Architecture(self.source.name, config, device=device, dtype=dtype, trust_remote_code=trusted)
        return Checkpoint(architecture, self.tensors)

    def tokenizer(self, options: LoadOptions) -> Any:
        return read_tokenizer(self.source, trust_remote_code=options.trust_remote_code)

    def copy_auxiliary_files(self, target: Path) -> None:
        for name in self.auxiliary_files:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.source.folder / name, target / name)

    def require_same_split(self, other: "Bundle") -> None:
        mine, theirs = self.manifest, other.manifest
        if mine.split_id != theirs.split_id:
            same_weights = mine.model.fingerprint == theirs.model.fingerprint
            cuts = f"{name_layers(mine.private_layers)} private, against {name_layers(theirs.private_layers)}"
            difference = "other weights" if not same_weights else cuts if mine.cut != theirs.cut else "another config"
            raise InputError(
                f"{self.source.name} and {other.source.name} come from different splits ({difference})",
                "Use the two halves that one `holdback split` wrote.",
            )

    def is_sealed_by(self, private: "Bundle") -> bool:
        assert private.manifest.secret is not None
        wanted = self.manifest.seal_with(private.manifest.secret)
        return hmac.compare_digest(wanted.encode(), (self.manifest.seal or "").encode(errors="replace"))


def is_bundle(name: str, kind: Kind) -> bool:
    """Also for the folder above a bundle of this kind, so that `open_bundle` can say which to give."""
    folder = locate(name).folder
    if (folder / MANIFEST_FILE).is_file():
        return True
    return (folder / kind / MANIFEST_FILE).is_file() and not any(folder.glob("*config.json"))


def public_name(source: Source) -> str:
    """The folders above a model are the owner's own business."""
    return source.repository or source.folder.resolve().name


def open_bundle(name: str, kind: Kind) -> Bundle:
    """`name` is a folder or a hub name."""
    source = locate(name)
    if not (source.folder / MANIFEST_FILE).is_file():
        inner = Path(name, kind)
        fix = f"Give {inner}." if (inner / MANIFEST_FILE).is_file() else "Give a folder that `split` or `tune` wrote."
        raise InputError(f"{name} is not {_NAMES[kind]}: it has no {MANIFEST_FILE}", fix)
    manifest = read_manifest(source.folder / MANIFEST_FILE)
    if manifest.kind != kind:
        raise InputError(f"{name} is {_NAMES[manifest.kind]}", f"Give {_NAMES[kind]} here.")
    if source.repository is not None:
        _download(source, manifest)
    for file in manifest.files:
        path = source.folder / file.name
        if not path.is_file():
            raise InputError(f"{file.name} of {name} is missing", "Copy or download the bundle again.")
        if path.stat().st_size != file.bytes or checksum(path) != file.sha256:
            raise InputError(
                f"{file.name} of {name} is damaged or was changed: its checksum differs",
                "Copy or download the bundle again, as binary files.",
            )
    return Bundle(source, manifest)


def _download(source: Source, manifest: Manifest) -> None:
    assert source.repository is not None
    for file in manifest.files:
        try:
            # A snapshot's folder is named after its commit.
            hub.hf_hub_download(source.repository, file.name, revision=source.folder.name)
        except (hub.errors.HfHubHTTPError, hub.errors.EntryNotFoundError) as error:
            raise InputError(
                f"The hub did not give {file.name} of {source.name} ({first_line(error, 60)})",
                "Check the network, and that the whole bundle was uploaded.",
            ) from error


def _is_shard(name: str) -> bool:
    return name.endswith(".safetensors")


def write_card(folder: Path, manifest: Manifest) -> None:
    """It has no checksum, so that the owner can add to it."""
    folders.write_card(folder, card_text(manifest), library="holdback")


def card_text(manifest: Manifest) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[^\w./@ -]", "_", text)

    base = ""
    if (equality := manifest.base_equality) and not manifest.tuned:
        same = f"All {equality.tensors:,} tensors here equal those of"
        base = f"\n{same if equality.equal else 'This folder differs from'} the base model `{plain(equality.base)}`.\n"
    return _CARD.format(
        name=plain(manifest.model.name),
        family=plain(manifest.model.family),
        depth=manifest.model.depth,
        private=name_layers(manifest.private_layers),
        tuned="tuned " if manifest.tuned else "",
        base=base,
    )


def with_progress(tensors: folders.NamedTensors, count: int, label: str, progress: Progress) -> folders.NamedTensors:
    with progress.bar(label, count) as advance:
        for each in tensors:
            yield each
            advance(1)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def describe(folder: Path) -> Written:
    shards = sorted(folder.glob("*.safetensors"))
    size = sum(path.stat().st_size for path in shards)
    return Written(folder=folder.name, tensors=len(TensorFiles(shards).names), bytes=size)
