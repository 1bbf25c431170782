"""Where and in what precision a model runs."""

from dataclasses import dataclass, fields
from pathlib import Path

import psutil
import torch

from holdback.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    device: str = "auto"
    dtype: str = "auto"
    tokenizer: str | None = None
    """Another folder or hub name to take the tokenizer from."""
    stream: bool = False
    """Hold one layer at a time even if the whole model would fit."""
    trust_remote_code: bool = False
    allow_pickle: bool = False
    fallback_base: str | None = None
    """What an adapter is applied to if the base that it names cannot be used."""
    dequantise: bool = False
    """Unpack quantised weights. They are too coarse to score or to write again, so only a suspect's are."""

    @classmethod
    def of(cls, settings: object, *, stream: bool = False) -> "LoadOptions":
        """Each option is the flag of the same name, where the command has that flag."""
        flags = {field.name: getattr(settings, field.name) for field in fields(cls) if hasattr(settings, field.name)}
        base = getattr(settings, "base", None)
        first = base if isinstance(base, str) else next(iter(base or ()), None)
        return cls(**{**flags, "stream": stream, "fallback_base": first})


def choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, there in present.items() if there))
    kind, _, index = name.partition(":")
    if kind not in present or (":" in name and not index.isdecimal()):
        raise InputError(f"{name!r} is not a device", "Use --device auto, cpu, cuda, cuda:N or mps.")
    if not present[kind] or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        raise InputError(f"This machine has no device {name}", "Leave out --device, or use --device cpu.")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device, saved: torch.dtype | None = None) -> torch.dtype:
    """bfloat16 is chosen only for a model that was `saved` in it, since it makes a worse model of some others.

    float16 is never chosen unasked: random layers can push activations past its range.
    """
    if name == "auto":
        lower = saved == torch.bfloat16 and device.type == "cuda" and has_native_bfloat16(device)
        return torch.bfloat16 if lower else torch.float32
    if name not in DTYPES:
        raise InputError(f"{name!r} is not a precision", "Use --dtype auto, float32, bfloat16 or float16.")
    return DTYPES[name]


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    # Inside a container psutil reports the host's memory.
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.is_file() and (limit := path.read_text().strip()).isdecimal():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
