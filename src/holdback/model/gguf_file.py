"""A GGUF file's settings, tensors and vocabulary, and the bytes that each token stands for. Needs no torch."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from holdback.core.errors import InputError, first_line, missing_extra

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}
"""Byte-level BPE writes each byte as one printable character."""
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


def token_bytes(pieces: Sequence[str | None]) -> list[bytes | None]:
    """From byte-level or SentencePiece pieces, with None for a special token."""
    byte_level = sum(piece.count("Ġ") - piece.count("▁") for piece in pieces if piece) > 0
    return [_decode(piece, byte_level) if piece else None for piece in pieces]


def _decode(piece: str, byte_level: bool) -> bytes:
    if byte_level:
        return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else piece.encode()
    if byte := _FALLBACK.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


_MAGIC = b"GGUF"
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_TEXT_TYPES = (1, 6)
"""Normal tokens and bytes."""


def is_gguf(name: str) -> bool:
    """A file, or a folder that has no other weights. Ollama's copies have no suffix."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return any(path.glob("*.gguf")) and not any(path.glob("*.safetensors")) and not any(path.glob("*model*.bin"))
    if not path.is_file():
        return path.suffix.lower() == ".gguf"
    with path.open("rb") as file:
        return file.read(4) == _MAGIC or path.suffix.lower() == ".gguf"


class GgufFile:
    """`name` is a file, any part of a split file, or a folder that holds one of those."""

    def __init__(self, name: str) -> None:
        try:
            import gguf
        except ImportError as error:
            raise missing_extra("gguf", "Reading a GGUF file") from error
        if not (path := Path(name).expanduser()).exists():
            raise InputError(f"There is no file {name}", "Check the path of the GGUF file.")
        self.name, self._library = name, gguf
        parts = _parts(_only_model_in(path) if path.is_dir() else path)
        with self.reading():
            readers = [gguf.GGUFReader(part) for part in parts]
            self._first = readers[0]
            self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
            self.family: str = self._field("general.architecture") or ""
            self.is_adapter: bool = self._field("general.type") == "adapter"
            self.lora_alpha: float = self._field("adapter.lora.alpha") or 0.0
            count = self._field("split.count") or 1
        if count != len(parts):
            raise InputError(
                f"{name} is one of {count} parts, and its name does not say where the others are",
                f"Put them all in one folder, with names such as model-00001-of-{count:05}.gguf.",
            )

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, NotImplementedError, OverflowError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.name} cannot be read as a language model in GGUF ({first_line(error, 80)})",
                "Copy or download it again.",
            ) from error

    def setting(self, key: str) -> Any:
        return self._field(f"{self.family}.{key}")

    def values(self, name: str, rows: Any = ...) -> NDArray[np.float32]:
        with self.reading():
            tensor = self.tensors[name]
            return np.asarray(self._library.quants.dequantize(np.array(tensor.data[rows]), tensor.tensor_type), "f4")

    def tokens(self) -> list[bytes | None]:
        with self.reading():
            pieces = self._field("tokenizer.ggml.tokens") or []
            types = self._field("tokenizer.ggml.token_type") or [_TEXT_TYPES[0]] * len(pieces)
            pairs = zip(pieces, types, strict=True)
            return token_bytes([piece if kind in _TEXT_TYPES else None for piece, kind in pairs])

    def names_for(self, names: list[str], depth: int) -> dict[str, str]:
        """What llama.cpp calls each of transformers' names, where it knows them in this file's family."""
        library = self._library
        kind = next((kind for kind, family in library.MODEL_ARCH_NAMES.items() if family == self.family), None)
        if kind is None:
            return {}
        table = library.get_tensor_name_map(kind, depth)
        found: dict[str, str] = {}
        for name in names:
            # In a GGUF file, a bare tensor such as Gemma 4's `layer_scalar` also ends in `.weight`.
            full = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
            for spelling in (full.replace("language_model.", ""), full.removeprefix("transformer.")):
                if own := table.get_name(spelling, try_suffixes=(".weight", ".bias")):
                    found.setdefault(name, own)
        return found

    def _field(self, key: str) -> Any:
        return field.contents() if (field := self._first.get_field(key)) else None


def _parts(path: Path) -> list[Path]:
    if not (split := _PART.fullmatch(path.name)):
        return [path]
    numbers = range(1, int(split["count"]) + 1)
    parts = [path.with_name(f"{split['stem']}-{number:05}-of-{split['count']}.gguf") for number in numbers]
    for part in parts:
        if not part.is_file():
            raise InputError(f"The part {part.name} is missing from {path.parent}", "Copy or download it too.")
    return parts or [path]


def _only_model_in(folder: Path) -> Path:
    models: dict[str, Path] = {}
    for path in sorted(folder.glob("*.gguf")):
        # A projector for images, and the statistics for quantising, are often published beside the model.
        if not re.search(r"mmproj|imatrix\.gguf", path.name):
            split = _PART.fullmatch(path.name)
            models.setdefault(split["stem"] if split else path.name, path)
    if not models:
        raise InputError(f"{folder} holds no language model in GGUF", "Give the model's own file.")
    if len(models) > 1:
        largest = max(models.values(), key=lambda path: path.stat().st_size)
        raise InputError(f"{folder} holds {len(models)} GGUF models", f"Give one of them, such as {largest}.")
    return next(iter(models.values()))
