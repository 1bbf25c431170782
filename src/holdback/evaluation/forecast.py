"""An estimate of a run's time, memory and disk, made before it starts."""

import time
from dataclasses import dataclass

import torch

from holdback.evaluation.testbed import Testbed
from holdback.model.architecture import Architecture
from holdback.model.matmul import matmul
from holdback.model.options import free_bytes
from holdback.results.verify import Method
from holdback.run.progress import duration
from holdback.training.queries import TextSampler
from holdback.training.trainee import Hardware

_SHARE_OF_PEAK = 0.35
"""What training reached of the bare rate of matrix products, on small models and a CPU."""
_SEARCH_AND_SCORING = 1.5
_NUMBERS_PER_STATE = 30
"""What a layer keeps for its gradient, per token and unit of width."""


@dataclass(frozen=True)
class Forecast:
    seconds: float
    memory: dict[str, float]
    """The bytes that each phase takes on each process's device, beyond what the libraries take."""
    disk: float
    free: float

    def sentence(self, *, at_most: bool) -> str:
        phase, peak = max(self.memory.items(), key=lambda item: item[1])
        text = (
            f"Estimate: {'up to' if at_most else 'about'} {duration(self.seconds)} without benchmarks, "
            f"{peak / 2**30:.1f} GiB of memory per process while {phase}, and {self.disk / 2**30:.1f} GiB of disk."
        )
        fix = "--recompute, a lower --micro-batch-tokens, or torchrun" if phase == "training" else "--dtype bfloat16"
        return text + f" Only {self.free / 2**30:.1f} GiB is free: try {fix}." * (peak > self.free)


def forecast(testbed: Testbed, sampler: TextSampler, method: Method, flops_per_token: float) -> Forecast:
    """`flops_per_token` is that of one pass of every attack and baseline."""
    architecture, hardware, settings = testbed.victim.architecture, testbed.hardware, testbed.settings
    answered = 2 * architecture.parameters * (method.query_tokens + method.sampled_tokens)
    flops = _SEARCH_AND_SCORING * flops_per_token * method.epochs * method.seeds * method.query_tokens + answered
    whole = architecture.parameters * architecture.dtype.itemsize
    step_tokens = method.batch_tokens or (method.batch_rows or 1) * settings.max_tokens
    head = architecture.vocabulary_size * architecture.width * architecture.dtype.itemsize
    phases = {
        "training": training_bytes(architecture, hardware, step_tokens),
        "querying the victim": whole * (not testbed.victim.parts.streams) + 2 * head,
        "sampling": (sampler.peak_bytes + head) * (method.sampled_tokens > 0),
        "running benchmarks": (1.25 * whole + head) * bool(settings.benchmarks),
    }
    # The head's inputs and a boundary; then two checkpoints, as the old one stays until the new one is whole.
    disk = 2 * method.query_tokens * architecture.width * architecture.dtype.itemsize + 2 * 12 * architecture.parameters
    disk += 4 * architecture.parameters * testbed.inspector.has_work(None) * (len(testbed.attacks) + 1) * method.seeds
    seconds = flops / (_SHARE_OF_PEAK * _matmul_rate(hardware) * method.processes)
    return Forecast(seconds, phases, disk, free_bytes(hardware.world.device))


def training_bytes(architecture: Architecture, hardware: Hardware, step_tokens: int) -> float:
    """For a whole model, on one process."""
    processes, layer = hardware.world.size, max(architecture.layer_parameters)
    shell, head = architecture.parameters - sum(architecture.layer_parameters), architecture.vocabulary_size
    # Weights, gradients and two moments.
    shards = 16 * architecture.parameters / processes
    # The shell and two layers are gathered, each with its gradient and a buffer for the exchange.
    gathered = 12 * (shell + 2 * layer) * (processes > 1)
    # The victim's head as the scorer and the loss hold it, its lowered copies, and the gradient of the surrogate's.
    heads = 16 * head * architecture.width
    tokens = min(hardware.micro_batch_tokens, max(step_tokens / processes, 512))
    kept_layers = 2 + architecture.depth / (_NUMBERS_PER_STATE if hardware.recomputes else 1)
    activations = 4 * _NUMBERS_PER_STATE * tokens * architecture.width * kept_layers
    logits = 16 * head * min(tokens, 128 if hardware.world.device.type == "cpu" else tokens)
    return shards + gathered + heads + activations + logits


def _matmul_rate(hardware: Hardware) -> float:
    device = hardware.world.device
    side = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device, dtype=torch.bfloat16 if hardware.bfloat16 else torch.float32)

    def seconds() -> float:
        began = time.perf_counter()
        float(matmul(matrix, matrix)[0, 0])
        return time.perf_counter() - began

    return 2 * side**3 / min(seconds() for _ in range(3))
