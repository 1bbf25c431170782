"""Writing folders of weights, so that a crash leaves none that looks whole."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from holdback.errors import InputError
from holdback.model.tensors import TensorFiles
from holdback.results.deployment import Written
from holdback.run.files import cannot_write
from holdback.run.progress import Advance
from holdback.run.tensor_files import write_tensors


def refuse_to_overwrite(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} exists, and weights are never overwritten", "Delete it, or choose another --out.")


@contextmanager
def appearing_whole(path: Path, mode: int = 0o777) -> Iterator[Path]:
    """Yields an empty folder, which becomes `path` once it is filled."""
    refuse_to_overwrite(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(mode)
        yield partial
        # safetensors makes its files for their owner alone, whatever the umask.
        for shard in partial.glob("*.safetensors"):
            shard.chmod(partial.stat().st_mode & 0o666)
        partial.rename(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def plan_shards(source: TensorFiles, names: Iterable[str], shard_bytes: int) -> list[list[str]]:
    """A tensor larger than a shard gets one of its own."""
    shards: list[list[str]] = []
    room = 0
    for name in names:
        size = source.read([name])[name].nbytes
        if size > room or not shards:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    return shards


def shard_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def copy_tensors(source: TensorFiles, names: Sequence[str], path: Path, advance: Advance) -> None:
    """The source's own metadata stays behind."""
    tensors: dict[str, torch.Tensor] = {}
    storages = set()
    for name, tensor in source.read(names).items():
        # A pickle stores tied tensors once, and safetensors refuses two names for the same memory.
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    write_tensors(path, tensors, format="pt")
    advance(len(names))


def copy_files(source: Path, names: Iterable[str], target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def describe(folder: Path) -> Written:
    shards = sorted(folder.glob("*.safetensors"))
    size = sum(path.stat().st_size for path in shards)
    return Written(folder=folder.name, tensors=len(TensorFiles(shards).names), bytes=size)
