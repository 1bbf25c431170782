"""An estimate of a run's memory and disk, made before it starts. `workload.py` has its time."""

from dataclasses import dataclass

from holdback.core.disk import disk_size
from holdback.core.progress import duration
from holdback.decide.engine.testbed import Testbed
from holdback.decide.verify.result import Method
from holdback.model.devices import free_bytes
from holdback.training.queries import TextSampler
from holdback.training.trainer import CHECKPOINT_BYTES


@dataclass(frozen=True)
class RunForecast:
    memory: dict[str, float]
    """The bytes that each phase takes on each process's device, beyond what the libraries take."""
    disk: float
    free: float

    def sentence(self, seconds: float, *, at_most: bool) -> str:
        phase, peak = max(self.memory.items(), key=lambda item: item[1])
        text = (
            f"Estimate: {'up to' if at_most else 'about'} {duration(seconds)} without benchmarks, "
            f"{peak / 2**30:.1f} GiB of memory per process while {phase}, and {disk_size(self.disk)} of disk."
        )
        fix = "--recompute, a lower --micro-batch-tokens, or torchrun" if phase == "training" else "--dtype bfloat16"
        if peak > self.free:
            text += f" Only {self.free / 2**30:.1f} GiB is free: try {fix}."
        return text


def forecast(testbed: Testbed, sampler: TextSampler, method: Method) -> RunForecast:
    architecture = testbed.victim.architecture
    hardware = testbed.hardware
    options = testbed.options
    whole = architecture.parameters * architecture.dtype.itemsize
    stored_states = 0
    if options.outputs == "logits":
        stored_states += 2 if options.defence else 1
    if testbed.is_split:
        stored_states += 1
    disk = stored_states * method.query_tokens * architecture.width * architecture.dtype.itemsize
    disk += CHECKPOINT_BYTES * architecture.parameters
    if testbed.inspector.has_work(None):
        each = 4 * architecture.parameters + (whole if options.save_replicas else 0)
        disk += (len(testbed.attacks) + 1) * method.seeds * each
    memory = memory_by_phase(testbed, sampler, method)
    return RunForecast(memory, disk, free_bytes(hardware.world.device))


def memory_by_phase(testbed: Testbed, sampler: TextSampler, method: Method) -> dict[str, float]:
    architecture = testbed.victim.architecture
    hardware = testbed.hardware
    options = testbed.options
    whole = architecture.parameters * architecture.dtype.itemsize
    step_tokens = method.batch_tokens or (method.batch_rows or 1) * options.data.max_tokens
    head = architecture.vocabulary_size * architecture.width * architecture.dtype.itemsize
    scoring = method.scoring_tokens * architecture.width * architecture.dtype.itemsize / hardware.world.size
    phases = {
        "training": hardware.training_bytes(architecture, step_tokens, architecture.parameters),
        "querying the victim": (0 if testbed.victim.parts.streams else whole) + 2 * head + scoring,
        "sampling": sampler.peak_bytes + head if method.sampled_tokens else 0,
        "running benchmarks": 1.25 * whole + head if options.benchmarks.tasks else 0,
    }
    # Throughout, each process keeps the victim's states on its share of the scoring rows, and a summary of them.
    return {phase: size + 2 * scoring for phase, size in phases.items()}
