"""From a hub name or a folder to the files of a model."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import yaml
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from holdback.core.ancestry import Ground, NamedBy
from holdback.core.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
_CARD = "README.md"
_HUB_SECONDS = 20
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", _CARD, "tokenizer.model.v*"]
_LICENCES = ["*LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "Notice*", "USE_POLICY*", "COPYING*"]
_OTHER_FOLDERS = ["[!a]*/*", "a[!d]*/*", "ad[!d]*/*"]
"""Those that do not start as additional_chat_templates does. The hub's patterns have no other way to say that."""
_SHARD = re.compile(r"(?P<stem>[^/]+)-(?P<number>\d+)-of-(?P<count>\d{1,6})(?P<suffix>\.safetensors|\.bin)")
_MLX_ADAPTER = "adapters.safetensors"
_PICKLE_SUFFIXES = {".bin", ".pt", ".pth", ".ckpt", ".pkl"}
_GGUF_FIX = "Give the Hugging Face folder or hub name that it was converted from."
_PICKLE_FIX = (
    "Save the model as safetensors with save_pretrained, or give its folder with --allow-pickle if you trust it."
)


class NeedsConsentError(InputError):
    """A model would run code, its own or a pickle's, and the user has not allowed that."""


class NeedsOwnCodeError(NeedsConsentError):
    """The code is the model's own, which --trust-remote-code allows."""


@dataclass(frozen=True)
class Source:
    """A model's folder. For a hub model only the small files are there until `weight_files` is called."""

    name: str
    folder: Path
    repository: str | None = None
    _unasked: set[str] = field(default_factory=set, compare=False, repr=False)
    """The files that are not in the cache, and for which the hub could not be asked."""

    @property
    def has_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    @property
    def has_mlx_adapter(self) -> bool:
        config = self.read_json(ADAPTER_CONFIG) if self.has_adapter else {}
        return "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)

    def has_weights(self) -> bool:
        """Whether a whole model is here, with or without an adapter beside it."""
        names = [stem + end for stem in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
        if not (self.folder / "config.json").is_file():
            return False
        return any(name in names or _is_model_shard(name) for name in self.listing())

    def has_tokenizer(self) -> bool:
        names = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
        return any(any(self.folder.glob(name)) for name in (*names, "*.tiktoken"))

    def config_json(self) -> dict[str, Any]:
        if not self._fetch("config.json"):
            raise self._no_weights("config.json")
        return self.read_json("config.json")

    def read_json(self, filename: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / filename).read_bytes())
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise InputError(f"{filename} of {self.name} is not a JSON object", "Restore or download it again.")
        return content

    def weight_files(self, *, allow_pickle: bool) -> list[Path]:
        """Those that `from_pretrained` would choose, or else one whole set of numbered shards."""
        if named := self.config_json().get("transformers_weights"):
            if not isinstance(named, str) or not re.fullmatch(r"[\w.-]+\.safetensors(\.index\.json)?", named):
                raise InputError(
                    f"transformers_weights of {self.name} names no safetensors file", "Correct config.json."
                )
            return [*map(self._shard, self._shard_names(named) if named.endswith(".json") else [named])]
        for single in ["model.safetensors", *(["pytorch_model.bin"] if allow_pickle else [])]:
            if path := self._fetch(single):
                return [path]
            if (self.folder / (index := f"{single}.index.json")).is_file():
                return [self._shard(shard) for shard in self._shard_names(index)]
            if shards := self._unindexed_shards(Path(single).suffix):
                return [self._shard(shard) for shard in shards]
        raise self._no_weights("model.safetensors")

    def other_sets_of_shards(self, chosen: list[Path]) -> list[list[Path]]:
        """The whole sets of shards that a local folder has beside the `chosen` files, with or without an index."""
        if self.repository is not None or self.config_json().get("transformers_weights"):
            return []
        numbered: dict[tuple[str, int], list[str]] = {}
        for name in sorted(self.listing()):
            if (part := _SHARD.fullmatch(name)) and _is_model_shard(name) and part["suffix"] == chosen[0].suffix:
                numbered.setdefault((part["stem"], int(part["count"])), []).append(name)
        # A set that lacks a shard is what is left of an earlier model.
        sets = [names for (_, count), names in numbered.items() if len(names) >= count]
        if chosen[0].name == "model.safetensors":
            with suppress(InputError, FileNotFoundError):
                sets.append(self._shard_names("model.safetensors.index.json"))
        others = [[self.folder / name for name in names] for names in sets]
        return [paths for paths in others if all(path.is_file() and path not in chosen for path in paths)]

    def adapter_file(self, *, allow_pickle: bool) -> Path:
        if self.has_mlx_adapter:
            if path := self._fetch(_MLX_ADAPTER):
                return path
            raise InputError(f"The MLX adapter {self.name} has no {_MLX_ADAPTER}", "Copy or download it again.")
        for name in ["adapter_model.safetensors", *(["adapter_model.bin"] if allow_pickle else [])]:
            if path := self._fetch(name):
                return path
        raise self._no_weights("adapter_model.safetensors")

    def is_packed_on_hub(self) -> bool:
        """Whether the hub says that most weights are not plain floats, which saves downloading them to find out."""
        if self.repository is None or hub_constants.HF_HUB_OFFLINE:
            return False
        try:
            with _without_hub_bars():
                counts = hub.get_safetensors_metadata(self.repository, revision=self.folder.name).parameter_count
        except Exception:  # The HTTP client's errors share no base with the hub's, and the tensors will tell.
            return False
        return sum(n for dtype, n in counts.items() if dtype not in ("F32", "F16", "BF16")) > sum(counts.values()) / 20

    def parents(self) -> dict[str, NamedBy]:
        """An adapter's base and every parent in the card, else the config's. `model/bases.py` says which are public."""
        named: dict[str, NamedBy] = {}
        if base := self.adapter_base():
            named[base] = "adapter"
        for name in map(self._nearby, self._card_bases()):
            # An adapter's card names its base again, without the revision.
            if all(name.partition("@")[0] != other.partition("@")[0] for other in named):
                named[name] = "card"
        if not named and self.repository is None and (self.folder / "config.json").is_file():
            # transformers 4 wrote here what the model was loaded from. A path may be any earlier checkpoint.
            origin = str(self.config_json().get("_name_or_path"))
            if _HUB_NAME.fullmatch(origin) and "/" in origin and not Path(origin).exists():
                named[origin] = "config"
        return named

    def bases(self) -> tuple[str, ...]:
        return tuple(self.parents())

    def card_is_unknown(self) -> bool:
        """A cache that transformers filled has no card. Only the hub can say whether there is one."""
        try:
            self._fetch(_CARD)
        except InputError:
            return True
        return _CARD in self._unasked

    def adapter_base(self) -> str | None:
        config = self.read_json(ADAPTER_CONFIG) if self.has_adapter else {}
        name = config.get("model" if self.has_mlx_adapter else "base_model_name_or_path")
        revision = config.get("revision")
        if not isinstance(name, str) or not name:
            return None
        name = self._nearby(name)
        return f"{name}@{revision}" if revision and not _is_folder(Path(name)) else name

    def _card_bases(self) -> list[str]:
        card = self.folder / _CARD
        text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
        if not (header := re.match(r"\s*---[ \t]*\n(.*?)\n---", text, re.DOTALL)):
            return []
        try:
            fields = yaml.safe_load(header[1])
        except yaml.YAMLError:
            return []
        named = fields.get("base_model") if isinstance(fields, dict) else None
        return [name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str) and name]

    def _nearby(self, name: str) -> str:
        """A relative path in a model's files dates from the folder where training ran, which is often just above."""
        if self.repository is not None or _is_folder(Path(name)):
            return name
        here = self.folder.absolute()
        found = (place / name for place in (here, *here.parents[:3]) if _is_folder(place / name))
        return next((str(path.resolve()) for path in found if (path / "config.json").is_file()), name)

    def listing(self) -> list[str]:
        if self.repository and not hub_constants.HF_HUB_OFFLINE:
            # With no network, what was downloaded is all there is.
            with suppress(Exception):
                return hub.list_repo_files(self.repository, revision=self.folder.name)
        return [path.name for path in self.folder.iterdir()]

    def _shard_names(self, index: str) -> list[str]:
        weight_map = self.read_json(index).get("weight_map")
        names = list(weight_map.values()) if isinstance(weight_map, dict) else []
        if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
            raise InputError(
                f"{index} of {self.name} does not list shards in its own folder",
                "Restore or download it again.",
            )
        return sorted(set(names))

    def _unindexed_shards(self, suffix: str) -> list[str]:
        """A shard's name says how many there are, so the index is not needed."""
        names = sorted(name for name in self.listing() if _is_model_shard(name) and name.endswith(suffix))
        parts = [part for name in names if (part := _SHARD.fullmatch(name))]
        if not parts:
            return []
        first = parts[0]
        for part in parts:
            if (part["stem"], part["count"]) != (first["stem"], first["count"]):
                raise InputError(
                    f"{self.name} holds two sets of shards, {first[0]} and {part[0]}, and no index to choose one",
                    "Move away the set that is not the model.",
                )
        numbers, count = {int(part["number"]) for part in parts}, int(first["count"])
        # Some tools count from 0.
        for number in range(1, count if 0 in numbers else count + 1):
            if number not in numbers:
                names.append(f"{first['stem']}-{number:0{len(first['number'])}}-of-{first['count']}{suffix}")
        return names

    def _shard(self, filename: str) -> Path:
        if path := self._fetch(filename):
            return path
        if self._unasked:
            raise self._not_in_cache(filename)
        raise InputError(f"The shard {filename} of {self.name} is missing", "Copy or download it again.")

    def _fetch(self, filename: str) -> Path | None:
        if (path := self.folder / filename).is_file():
            return path
        if self.repository is None:
            return None
        with _hub_errors(self.name), _without_hub_bars() if filename == _CARD else nullcontext():
            try:
                # A snapshot's folder is named after its commit, so weights and config cannot come apart.
                return Path(hub.hf_hub_download(self.repository, filename, revision=self.folder.name))
            except hub_errors.LocalEntryNotFoundError:
                # The cache remembers the files that the hub once said a commit does not have.
                if hub.try_to_load_from_cache(self.repository, filename, revision=self.folder.name) is None:
                    self._unasked.add(filename)
                return None
            except hub_errors.EntryNotFoundError:
                return None

    def _not_in_cache(self, wanted: str) -> InputError:
        return InputError(
            f"The cache has no {wanted} of {self.name}, and holdback could not ask the hub for it",
            "Check the network, and that HF_HUB_OFFLINE is not set.",
        )

    def _no_weights(self, wanted: str) -> InputError:
        # A trainer leaves pickles of its own state beside the weights.
        names = [name for name in self.listing() if not re.match("training_args|optimizer|scheduler|rng_state", name)]
        suffixes = {Path(name).suffix.lower() for name in names}
        inner = sorted(
            path.parent for name in ("config.json", ADAPTER_CONFIG) for path in self.folder.glob(f"*/{name}")
        )
        if inner and wanted == "config.json":
            newest = max(inner, key=lambda path: (len(path.name), path.name))
            return InputError(
                f"{self.name} has no config.json, but holds folders that are models",
                f"Give one of them, such as {Path(self.name, newest.name)}.",
            )
        if ".gguf" in suffixes:
            return InputError(f"{self.name} holds GGUF files, which cannot be scored by layer", _GGUF_FIX)
        if suffixes & _PICKLE_SUFFIXES and wanted != "config.json":
            return NeedsConsentError(f"{self.name} holds its weights as a pickle, which can run code", _PICKLE_FIX)
        if wanted in self._unasked:
            return self._not_in_cache(wanted)
        others = sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)
        if others and wanted == "model.safetensors":
            if _SHARD.fullmatch(others[0]) and others[0].startswith(("public-", "private-")):
                return InputError(f"{self.name} is one half of a split", "Give the model, or `holdback join` the two.")
            return InputError(
                f"{self.name} has no {wanted} and no numbered shards, only {others[0]}",
                f"If that file is the whole model in transformers' layout, rename it to {wanted}.",
            )
        return InputError(f"{self.name} has no {wanted}", "Give a folder written by save_pretrained.")


def locate(name: str, *, with_code: bool = False) -> Source:
    """A folder, else a hub name with an optional `@revision`."""
    if name and _is_folder(Path(name)):
        return Source(name, Path(name).expanduser())
    path = Path(name)
    if path.suffix.lower() == ".gguf":
        raise InputError(f"{name} is a GGUF file, which cannot be scored by layer", _GGUF_FIX)
    if os.path.isfile(os.path.expanduser(path)):  # noqa: PTH111, PTH113
        if path.suffix.lower() in _PICKLE_SUFFIXES:
            raise NeedsConsentError(f"{name} is a pickle, which can run code", _PICKLE_FIX)
        raise InputError(f"{name} is a file, not a model", "Give the folder that holds config.json.")
    if not (parts := _HUB_NAME.fullmatch(name)):
        raise InputError(f"There is no folder {name!r}", "Give a model's folder, or a hub name such as owner/model.")
    with _hub_errors(name), _without_hub_bars():
        folder = hub.snapshot_download(
            parts["repository"],
            revision=parts["revision"],
            allow_patterns=_SMALL_FILES + _LICENCES + (["*.py"] if with_code else []),
            ignore_patterns=_OTHER_FOLDERS,
        )
    return Source(name, Path(folder), parts["repository"])


def identity(name: str) -> str:
    """The same for two spellings of one folder, or of one hub model at one revision."""
    if _is_folder(Path(name)):
        return str(Path(name).expanduser().resolve())
    repository, _, revision = name.partition("@")
    return f"{repository.lower()}@{revision or 'main'}"


def ask_if_public(name: str) -> Ground:
    """What the hub says of a model. A gated one is public: anyone can ask for it."""
    if _is_folder(Path(name)) or not (parts := _HUB_NAME.fullmatch(name)):
        return "folder"
    try:
        private = hub.model_info(parts["repository"], revision=parts["revision"], timeout=_HUB_SECONDS).private
    except hub_errors.GatedRepoError:
        return "hub-public"
    except (hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError, hub_errors.HFValidationError):
        return "not-on-hub"
    except Exception:  # The HTTP client's errors share no base with the hub's.
        return "hub-not-asked"
    if private is None:
        return "hub-not-asked"
    return "hub-private" if private else "hub-public"


def _is_model_shard(filename: str) -> bool:
    parts = _SHARD.fullmatch(filename)
    return parts is not None and re.fullmatch(r"(ft-|pytorch_)?model(\.safetensors)?", parts["stem"]) is not None


def _is_folder(path: Path) -> bool:
    """A name from a model's files may be too long for a path, or lie in someone else's home."""
    return os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112 (pathlib raises for those)


@contextmanager
def _without_hub_bars() -> Iterator[None]:
    if are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise InputError(
            f"{name} is a gated model", "Accept its licence on the hub, then run `hf auth login`."
        ) from error
    except (
        hub_errors.HfHubHTTPError,
        hub_errors.HFValidationError,
        hub_errors.LocalEntryNotFoundError,
        hub_errors.OfflineModeIsEnabled,
    ) as error:
        raise InputError(
            f"{name} is not a folder here, and the hub did not give it ({_hub_cause(error)})",
            "Check the name and the network; for a private model run `hf auth login`.",
        ) from error


def _hub_cause(error: BaseException) -> str:
    """The hub's own messages are long, and mostly an address."""
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return "it has no such model, or none that you may see"
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return "it has no such revision"
    if isinstance(error, hub_errors.HFValidationError):
        return "that is not a valid name there"
    if hub_constants.HF_HUB_OFFLINE:
        return "holdback could not ask it, as HF_HUB_OFFLINE is set, and the cache lacks the model or part of it"
    for each in (error, error.__cause__):
        if isinstance(each, hub_errors.HfHubHTTPError) and each.response is not None:
            return f"it answered with status {each.response.status_code}"
    return "holdback could not ask it, and the cache lacks the model or part of it"
