"""A rough estimate of a run's time, memory and disk, made before it starts."""

import time
from collections.abc import Sequence

import torch

from holdback.attacks.interface import Approach
from holdback.model.architecture import Architecture
from holdback.model.matmul import matmul
from holdback.model.options import free_bytes
from holdback.results.copying import Method
from holdback.training.trainee import Hardware

_SHARE_OF_PEAK = 0.35
"""What training reached of the bare rate of matrix products, on small models and a CPU."""
_SEARCH_AND_SCORING = 1.5


def forecast(
    architecture: Architecture, approaches: Sequence[Approach], method: Method, hardware: Hardware, *, at_most: bool
) -> str:
    trained = sum(approach.flops_per_token for approach in approaches) * method.epochs * method.seeds
    answered = 2 * architecture.parameters * (method.query_tokens + method.sampled_tokens)
    flops = _SEARCH_AND_SCORING * trained * method.query_tokens + answered
    seconds = flops / (_SHARE_OF_PEAK * _product_rate(hardware) * method.processes)
    # Weights, gradients and two moments; then about 30 numbers per token, unit of width and kept layer.
    weights = 16 * architecture.parameters / method.processes
    tokens = min(hardware.micro_batch_tokens, method.batch_tokens or hardware.micro_batch_tokens)
    kept_layers = 2 + architecture.depth / (30 if hardware.recompute else 1)
    memory = weights + 4 * 30 * tokens * architecture.width * kept_layers + 2**30
    disk = 2 * method.query_tokens * architecture.width * architecture.dtype.itemsize + 12 * architecture.parameters
    text = (
        f"Estimate: {'up to' if at_most else 'about'} {_duration(seconds)} without benchmarks, "
        f"{memory / 2**30:.1f} GiB of memory per process, and {disk / 2**30:.1f} GiB of disk while it runs."
    )
    if memory > (free := free_bytes(hardware.world.device)):
        text += f" Only {free / 2**30:.1f} GiB is free: try --recompute, a lower --micro-batch-tokens, or torchrun."
    return text


def _product_rate(hardware: Hardware) -> float:
    device = hardware.world.device
    side = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device, dtype=torch.bfloat16 if hardware.bfloat16 else torch.float32)

    def seconds() -> float:
        began = time.perf_counter()
        float(matmul(matrix, matrix)[0, 0])
        return time.perf_counter() - began

    return 2 * side**3 / min(seconds() for _ in range(3))


def _duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} min" if minutes < 120 else f"{minutes / 60:,.0f} hours"
