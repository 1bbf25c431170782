"""Versioned safetensors files of torch's tensors or NumPy's arrays, written whole or not at all."""

import errno
import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import SafetensorError, safe_open

from holdback.core.cache import damaged
from holdback.core.files import replacing
from holdback.core.results import FORMAT_VERSION, check_format


def write_tensors(path: Path, tensors: Mapping[str, Any], **metadata: str) -> None:
    arrays = all(isinstance(tensor, np.ndarray) for tensor in tensors.values())
    ready = {name: np.ascontiguousarray(each) if arrays else each.cpu().contiguous() for name, each in tensors.items()}
    library = importlib.import_module("safetensors.numpy" if arrays else "safetensors.torch")
    with replacing(path) as partial:
        try:
            library.save_file(ready, partial, {"format_version": str(FORMAT_VERSION), **metadata})
        except SafetensorError as error:
            # The library keeps only the text of a system error.
            full = [code for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) if os.strerror(code) in str(error)]
            raise OSError(full[0] if full else errno.EIO, str(error)) from error


@contextmanager
def open_tensors(path: Path, framework: Literal["pt", "numpy"] = "pt") -> Iterator[Any]:
    try:
        opened = safe_open(path, framework=framework)
    except SafetensorError as error:
        raise damaged(path) from error
    with opened as file:
        version = (file.metadata() or {}).get("format_version", "")
        check_format(path, int(version) if version.isdecimal() else None)
        yield file


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with open_tensors(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
