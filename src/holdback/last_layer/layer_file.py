"""The recovered layer as a safetensors file."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from holdback.errors import InputError
from holdback.geometry.subspace import Subspace
from holdback.last_layer.probing import Probe
from holdback.run.tensor_files import write_tensors
from holdback.stats import Floats


def check_replaceable(path: Path) -> None:
    """Only a layer that an earlier audit saved may be overwritten."""
    if not path.exists():
        return
    with suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:
        if "up_to" in (file.metadata() or {}):
            return
    raise InputError(f"{path} would be overwritten", "Choose another --out.")


def save_layer(path: Path, probe: Probe, subspace: Subspace, axes: Floats | None, vocabulary: int) -> None:
    """`weight` is [tokens, rank], in the order of the token ids."""
    chunks = probe.layer(subspace, np.arange(vocabulary))
    weight = np.concatenate([(chunk if axes is None else chunk @ axes).astype(np.float32) for chunk in chunks])
    if not subspace.logits:
        weight -= weight.mean(0, dtype=np.float64)
    write_tensors(path, {"weight": weight}, up_to="linear map" if axes is None else "rotation")
