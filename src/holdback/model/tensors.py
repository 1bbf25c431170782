"""A checkpoint's tensors by the names that they have on disk, read a few at a time."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from holdback.core.errors import InputError, first_line

PLAIN_DTYPES = {torch.float64, torch.float32, torch.bfloat16, torch.float16}
_WRAPPERS = {"_orig_mod", "module", "_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer"}


class Tensors(ABC):
    @property
    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]: ...

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.read([name])[name]

    def digest(self) -> str:
        """SHA-256 of every tensor's name, type, shape and bytes. Sharding does not change it."""
        digest = hashlib.sha256()
        for name in self.names:
            tensor = self[name]
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
            digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


class RenamedTensors(Tensors):
    """Some of `inner`'s tensors. `origins` gives, for each new name, the name there."""

    def __init__(self, inner: Tensors, origins: Mapping[str, str]) -> None:
        self._inner, self._origins = inner, origins

    @property
    def names(self) -> list[str]:
        return sorted(self._origins)

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        origins = {name: self._origins[name] for name in names}
        found = self._inner.read(origins.values())
        return {name: found[origin] for name, origin in origins.items()}


class TensorsInMemory(Tensors):
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors

    @property
    def names(self) -> list[str]:
        return sorted(self._tensors)

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Copies, since a caller may train what it reads."""
        return {name: self._tensors[name].clone(memory_format=torch.contiguous_format) for name in names}


class TensorFiles(Tensors):
    def __init__(self, paths: Sequence[Path]) -> None:
        self._homes: dict[str, Path] = {}
        for path in paths:
            for name in _names_in(path):
                if name in self._homes:
                    raise InputError(
                        f"{name} is in both {self._homes[name].name} and {path.name}",
                        "Save the model again, into an empty folder.",
                    )
                self._homes[name] = path

    @property
    def names(self) -> list[str]:
        return sorted(self._homes)

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """The tensors are mapped from their files, and the mapping goes when they do."""
        wanted: dict[Path, list[str]] = {}
        for name in names:
            wanted.setdefault(self._homes[name], []).append(name)
        tensors = {}
        for path, group in wanted.items():
            if path.suffix == ".safetensors":
                with safe_open(path, framework="pt") as file:
                    tensors.update({name: file.get_tensor(name) for name in group})
            else:
                content = _unpickle(path)
                tensors.update({name: content[name] for name in group})
        return tensors


def without_wrappers(name: str) -> str:
    """A wrapper may sit around the model or around each layer."""
    return ".".join(step for step in name.split(".") if step not in _WRAPPERS)


def _names_in(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(_unpickle(path))
    try:
        with safe_open(path, framework="pt") as file:
            return list(file.keys())
    except SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(16) == b"version https://":
                raise InputError(f"{path} is a Git LFS pointer, not weights", "Run `git lfs pull`.") from error
        raise _damaged(path, error) from error


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    except Exception as error:  # Unpickling raises whatever the damaged stream leads it to.
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is cut off or damaged ({first_line(error)})", "Copy or download it again.")
