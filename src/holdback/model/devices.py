"""Where and in what precision a model runs, and the fastest kernels for it there.

PyTorch sends float32 products to MKL, which does not use AVX-512 on AMD processors and then runs at a third of oneDNN's
speed. Without AVX-512, oneDNN is no faster. On Intel processors it is slower, by up to half for a gradient.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from transformers.activations import FastGELUActivation, NewGELUActivation

from holdback.core.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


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


HARMLESS_ROUNDING = 0.005
"""The divergence from float32, in nats per token, below which a model may train in bfloat16."""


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


HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_AVAILABLE = (
    HAS_ONEDNN and torch.backends.mkl.is_available() and "Intel" not in torch.cpu.get_capabilities()["cpu_name"]
)
_LEAST_PRODUCTS = 2**23
"""Below this, setting up a kernel for each new shape costs more than it saves."""


def fast_matmul(device: torch.device) -> AbstractContextManager[Any]:
    """Within this, linear layers and attention take the faster route, at the same precision."""
    if device.type == "cuda":
        # cuDNN's attention builds a plan for each new shape, and nearly every batch here has one.
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    return _ThroughOneDnn() if _AVAILABLE and device.type == "cpu" else nullcontext()


def fuse_activations(layer: nn.Module) -> None:
    """GPT-2 and its like compute GELU in eight steps, for which PyTorch has one kernel."""
    for name, module in list(layer.named_modules()):
        if type(module) in (NewGELUActivation, FastGELUActivation):
            layer.set_submodule(name, nn.GELU("tanh"))


def matmul(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """inputs @ weight.T + bias, with no gradient. `weight` may be a transposed view at no cost."""
    if not _suits(inputs, weight):
        return torch.nn.functional.linear(inputs, weight, bias)
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")
    return output


class _ThroughOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs and _suits(*args[:2]):
            bias = args[2] if len(args) > 2 else None
            return _linear(args[0], args[1], bias)
        if func is torch.addmm and not kwargs and args[0].ndim == 1 and _suits(args[1], args[2].T):
            return _linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        # A view made in here could not be changed in place by the model.
        return matmul(inputs, weight, bias).detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, weight), (gradient,) = context.saved_tensors, gradients
        for_inputs, for_weight, for_bias = context.needs_input_grad
        flat = gradient.flatten(0, -2)
        return (
            matmul(gradient, weight.T) if for_inputs else None,
            matmul(flat.T, inputs.flatten(0, -2).T) if for_weight else None,
            flat.sum(0) if for_bias else None,
        )


_linear: Callable[..., torch.Tensor] = _Linear.apply


def _suits(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    return (
        _AVAILABLE
        and inputs.is_cpu
        and not torch.is_autocast_enabled("cpu")
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.ndim >= weight.ndim == 2
        and inputs.numel() * len(weight) >= _LEAST_PRODUCTS
        and inputs.numel() >= 16 * inputs.shape[-1]
    )
