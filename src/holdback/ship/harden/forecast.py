"""The time, memory and disk that a run of `harden` will take, worked out before it starts."""

from dataclasses import dataclass
from pathlib import Path

from holdback.core.countdown import Work
from holdback.core.disk import disk_size, free_disk, require_room
from holdback.core.progress import duration
from holdback.data.tokenising import count_tokens
from holdback.decide.step_times import StepTimes
from holdback.model.devices import free_bytes
from holdback.ship.harden.models import ModelPair
from holdback.ship.harden.options import HardenOptions
from holdback.ship.harden.prefixes import (
    SAMPLED_ROW_TOKENS,
    SAMPLING,
    SCORING,
    TEACHING,
    TRAINING,
    HardeningRows,
    probe_tokens,
    sampler_of,
    step_tokens,
)
from holdback.ship.harden.search import curve_prefixes, tried_prefixes
from holdback.training.trainee import Hardware
from holdback.training.trainer import CHECKPOINT_BYTES

_USUAL_PROBES = 4
"""The search for a learning rate takes from three to six."""
_FILE_BYTES_PER_SECOND = 500e6
_SAMPLE_BYTES_PER_TOKEN = 7


@dataclass(frozen=True)
class _Course:
    """One way that the run can go."""

    work: dict[str, Work]
    disk: float

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.work.values())


class Forecast:
    """A search can end early or late, so there is a shortest and a longest course. With --private they are one."""

    def __init__(
        self, options: HardenOptions, pair: ModelPair, texts: HardeningRows, hardware: Hardware, fixed: int | None
    ) -> None:
        self._options = options
        self._pair = pair
        self._texts = texts
        self._hardware = hardware
        self._model = model = pair.base.architecture
        self._times = StepTimes.of(pair.base.weights, hardware)
        files = pair.base.weights.files
        self._model_bytes = sum(files[name].nbytes for name in files.names)
        self._reading_seconds = self._model_bytes / _FILE_BYTES_PER_SECOND

        searches = [[fixed]] if fixed else [tried_prefixes(model.depth, needed) for needed in range(1, model.depth + 1)]
        before = [model.depth] if pair.tuned is None and not fixed else []
        after = curve_prefixes(model.depth) if options.curve else []
        runs = [list(dict.fromkeys([*before, *search, *after])) for search in searches]
        self._largest = max(map(max, runs))
        courses = [self._course(prefixes) for prefixes in runs]
        self.shortest = min(courses, key=lambda course: course.seconds)
        self.longest = max(courses, key=lambda course: course.seconds)
        self._least_disk = min(course.disk for course in courses)
        self._most_disk = max(course.disk for course in courses)

    def require_room(self, folder: Path, stored: int) -> None:
        """`stored` is the bytes that this run wrote there before it was stopped."""
        require_room(folder, self._least_disk - stored, "lower --train-tokens or --private")

    def sentence(self, folder: Path) -> str:
        least, most = duration(self.shortest.seconds), duration(self.longest.seconds)
        time = f"about {most}" if least == most else f"{least} to {most}, as the search goes,"
        memory = self._memory()
        text = (
            f"Estimate: {time} without benchmarks, {memory / 2**30:.1f} GiB of memory per process, "
            f"and {disk_size(self._most_disk)} of disk."
        )
        if memory > (free := free_bytes(self._hardware.world.device)):
            text += f" Only {free / 2**30:.1f} GiB of memory is free: try --private, --recompute or torchrun."
        if self._most_disk > (free := free_disk(folder)):
            text += f" Only {disk_size(free)} of disk is free, which may not last."
        return text

    def _course(self, prefixes: list[int]) -> _Course:
        """`prefixes` are the numbers of layers that it trains, in order."""
        work = {
            SAMPLING: self._sampling(),
            TEACHING: self._teaching(),
            TRAINING: self._training(prefixes),
            SCORING: self._scoring(prefixes),
            # The written model is read back, and compared with the base.
            "writing": Work(1, 4 * self._reading_seconds),
        }
        return _Course(work, self._disk(prefixes))

    def _sampling(self) -> Work:
        options = self._options
        texts = self._texts
        if options.from_base:
            return Work(0, 0)
        if options.data.sources:
            wanted = [(texts.training, texts.tokens - count_tokens(texts.training))]
        else:
            wanted = [(texts.held_out, self._held_out_tokens()), (texts.training, texts.tokens)]
        seconds = 0.0
        for prompts, tokens in wanted:
            sampler = sampler_of(options, self._pair, self._hardware, prompts, tokens)
            seconds += self._times.sampling(tokens, sampler.expected_steps)
        return Work(sum(tokens for _, tokens in wanted), seconds)

    def _teaching(self) -> Work:
        if self._options.from_base:
            return Work(0, 0)
        tokens = self._texts.tokens
        return Work(tokens, tokens * self._times.forward + self._reading_seconds)

    def _training(self, prefixes: list[int]) -> Work:
        options = self._options
        tokens = self._texts.tokens
        runs: list[tuple[int, float]] = [(count, options.training.epochs * tokens) for count in prefixes]
        if not options.training.learning_rate:
            runs += [(prefixes[0], probe_tokens(options, tokens))] * _USUAL_PROBES
        times = self._times
        # The logits, the gradient of the states, and the teacher's logits.
        head = times.head * (2 if options.from_base else 3)
        seconds = 0.0
        for count, run_tokens in runs:
            steps = run_tokens / step_tokens(options, tokens)
            seconds += run_tokens * (times.training(trained=count / self._model.depth) + head)
            seconds += steps * self._trained(count) * times.update + self._reading_seconds
        return Work(sum(run_tokens for _, run_tokens in runs), seconds)

    def _scoring(self, prefixes: list[int]) -> Work:
        # The base, the fine-tune and each trained prefix. Then each of those untrained, and each quarter untrained.
        models = 2 + len(prefixes)
        if not self._options.from_base:
            models += len(prefixes) + 3
        tokens = models * self._held_out_tokens()
        return Work(tokens, tokens * (self._times.forward + 2 * self._times.head) + models * self._reading_seconds)

    def _disk(self, prefixes: list[int]) -> float:
        model = self._model
        tokens = self._texts.tokens
        per_token = 0 if self._options.from_base else model.width * model.dtype.itemsize + _SAMPLE_BYTES_PER_TOKEN
        kept = self._model_bytes * sum(map(self._trained, prefixes)) / model.parameters
        # The checkpoints are gone by the time that the model is written.
        checkpoints = CHECKPOINT_BYTES * self._trained(max(prefixes))
        return tokens * per_token + kept + max(checkpoints, self._model_bytes)

    def _memory(self) -> float:
        model = self._model
        hardware = self._hardware
        tokens = step_tokens(self._options, self._texts.tokens)
        training = hardware.training_bytes(model, tokens, self._trained(self._largest))
        if self._options.from_base:
            return training
        # Each process samples text from a whole fine-tune.
        return max(training, model.parameters * (2 if hardware.bfloat16 else model.dtype.itemsize))

    def _held_out_tokens(self) -> int:
        rows = self._texts.held_out
        return count_tokens(rows) if self._options.data.sources else len(rows) * SAMPLED_ROW_TOKENS

    def _trained(self, count: int) -> int:
        return sum(self._model.layer_parameters[:count])
