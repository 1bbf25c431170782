"""A GGUF file's settings, tensors and vocabulary. Needs no torch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from holdback.errors import InputError, first_line, missing_extra
from holdback.model.token_bytes import token_bytes

_MAGIC = b"GGUF"
_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_TEXT_TYPES = (1, 6)
"""Normal tokens and bytes."""
_PAIRED_ROTARY = (
    *("llama", "granite", "granitemoe", "mistral3", "smollm3", "olmo", "arcee", "deci", "minicpm"),
    *("baichuan", "internlm2", "deepseek"),
)
"""For these, llama.cpp reorders Q and K to rotate neighbouring rows. transformers rotates the two halves of a head."""
_FUSED_BY_HEAD = ("gptneox", "bloom")
"""For these, transformers keeps Q, K and V together in each head, and llama.cpp all of Q, then K, then V."""


def is_gguf(name: str) -> bool:
    """Ollama's copies have no suffix."""
    path = Path(name).expanduser()
    if not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    with path.open("rb") as file:
        return file.read(4) == _MAGIC or path.suffix.lower() == ".gguf"


class GgufFile:
    def __init__(self, name: str) -> None:
        try:
            import gguf
        except ImportError as error:
            raise missing_extra("gguf", "Reading a GGUF file") from error
        if not (path := Path(name).expanduser()).is_file():
            raise InputError(f"There is no file {name}", "Check the path of the GGUF file.")
        self.name, self._library = name, gguf
        with self.reading():
            readers = [gguf.GGUFReader(part) for part in _parts(path)]
            self._first = readers[0]
            self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
            self.family: str = self._field("general.architecture") or ""

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, NotImplementedError, OverflowError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.name} cannot be read as a language model in GGUF ({first_line(error, 80)})",
                "Give the whole file, or the first of its parts.",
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
        """For each of transformers' names that has a tensor here, that tensor's name."""
        library = self._library
        kind = next((kind for kind, family in library.MODEL_ARCH_NAMES.items() if family == self.family), None)
        if kind is None:
            raise InputError(
                f"{self.name} has the architecture {self.family!r:.40}, which the gguf package does not know",
                "Upgrade it with: pip install -U gguf",
            )
        table = library.get_tensor_name_map(kind, depth)
        found = {
            name: table.get_name(name.replace("language_model.", ""), try_suffixes=(".weight", ".bias"))
            for name in names
        }
        return {name: own for name, own in found.items() if own in self.tensors}

    def as_in_transformers(self, name: str) -> NDArray[np.float32]:
        """A tensor with what llama.cpp's converter did to it undone."""
        values, part = self.values(name), name.rpartition(".")[0].rpartition(".")[2]
        with self.reading():
            heads = self.setting("attention.head_count")
            if self.family in _PAIRED_ROTARY and part in ("attn_q", "attn_k"):
                heads = (part == "attn_k" and self.setting("attention.head_count_kv")) or heads
                return values.reshape(heads, -1, 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            if self.family in _FUSED_BY_HEAD and part == "attn_qkv":
                return values.reshape(3, heads, -1).swapaxes(0, 1).reshape(values.shape)
        if self.family == "gpt2" and name.startswith("blk."):
            return np.ascontiguousarray(values.T)
        return values - 1 if self.family in ("gemma", "gemma2", "gemma3") and name.endswith("norm.weight") else values

    def _field(self, key: str) -> Any:
        return field.contents() if (field := self._first.get_field(key)) else None


def _parts(path: Path) -> list[Path]:
    if not (split := _FIRST_PART.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{split[1]}-{part:05}-of-{split[2]}.gguf") for part in range(1, int(split[2]) + 1)]
