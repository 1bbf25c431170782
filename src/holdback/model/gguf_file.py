"""The last layer and the vocabulary of a GGUF file, as llama.cpp serves them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from holdback.errors import InputError, first_line, missing_extra
from holdback.model.served_layer import ServedLayer
from holdback.model.token_bytes import token_bytes
from holdback.stats import Floats

_MAGIC = b"GGUF"
_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_DIVIDING = ("granite", "minicpm")
"""These architectures divide their logits by `logit_scale`. The others multiply."""
_TEXT_TYPES = (1, 6)
"""Normal tokens and bytes."""


def is_gguf(name: str) -> bool:
    """Ollama's copies have no suffix."""
    path = Path(name).expanduser()
    if not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    with path.open("rb") as file:
        return file.read(4) == _MAGIC or path.suffix.lower() == ".gguf"


def read_gguf_tokens(name: str) -> list[bytes | None]:
    with _reading(name) as (gguf, path):
        return _tokens(gguf.GGUFReader(path))


def read_gguf_layer(name: str) -> ServedLayer:
    with _reading(name) as (gguf, path):
        readers = [gguf.GGUFReader(part) for part in _parts(path)]
        tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        family = _field(readers[0], "general.architecture")

        def setting(key: str) -> Any:
            return _field(readers[0], f"{family}.{key}")

        def plain(tensor: Any, part: Any = ...) -> Floats:
            return np.asarray(gguf.quants.dequantize(np.array(tensor.data[part]), tensor.tensor_type), np.float64)

        def vector(key: str, factor: float = 1.0) -> Floats | None:
            return factor * plain(tensors[key]) if key in tensors else None

        head = tensors.get("output.weight") or tensors["token_embd.weight"]
        scale = (setting("logit_scale") or 1.0) ** (-1 if family.startswith(_DIVIDING) else 1)
        gain = vector("output_norm.weight")
        return ServedLayer(
            width=plain(head, [0]).shape[1],
            size=len(head.data),
            rows=lambda tokens: scale * plain(head, list(tokens)),
            bias=vector("output.bias", scale),
            cap=setting("final_logit_softcapping") or None,
            norm=None if gain is None else "rms" if setting("attention.layer_norm_rms_epsilon") else "layer",
            gain=gain,
            shift=vector("output_norm.bias"),
            tokens=_tokens(readers[0]),
        )


@contextmanager
def _reading(name: str) -> Iterator[tuple[Any, Path]]:
    try:
        import gguf
    except ImportError as error:
        raise missing_extra("gguf", "Reading a GGUF file") from error
    if not (path := Path(name).expanduser()).is_file():
        raise InputError(f"There is no file {name}", "Give the GGUF file that the server runs.")
    try:
        yield gguf, path
    except (AttributeError, LookupError, NotImplementedError, OverflowError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} cannot be read as a language model in GGUF ({first_line(error, 80)})",
            "Give the whole file that the server runs, or the first of its parts.",
        ) from error


def _parts(path: Path) -> list[Path]:
    if not (split := _FIRST_PART.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{split[1]}-{part:05}-of-{split[2]}.gguf") for part in range(1, int(split[2]) + 1)]


def _field(reader: Any, key: str) -> Any:
    return field.contents() if (field := reader.get_field(key)) else None


def _tokens(reader: Any) -> list[bytes | None]:
    pieces = _field(reader, "tokenizer.ggml.tokens") or []
    types = _field(reader, "tokenizer.ggml.token_type") or [_TEXT_TYPES[0]] * len(pieces)
    return token_bytes([piece if kind in _TEXT_TYPES else None for piece, kind in zip(pieces, types, strict=True)])
