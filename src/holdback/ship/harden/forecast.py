"""The time, memory and disk that a run of `harden` will take, worked out before it starts."""

import math
from collections.abc import Sequence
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
    has_trials,
    probe_tokens,
    sampler_of,
    step_tokens,
)
from holdback.ship.harden.search import curve_prefixes, quarter_prefixes, tried_prefixes
from holdback.training.trainee import Hardware
from holdback.training.trainer import CHECKPOINT_BYTES, USUAL_PROBES

_CHANCE_OF_A_SECOND_RUN = 0.5
"""That trials lead the search to train a second prefix in full."""
_FILE_BYTES_PER_SECOND = 500e6
_SAMPLE_BYTES_PER_TOKEN = 7


@dataclass(frozen=True)
class _Course:
    """One way that the run can go."""

    work: dict[str, Work]
    disk: float
    largest: int
    """The most layers that it trains at once."""

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.work.values())


class Forecast:
    """A search can end early or late, so the time is that of a course between the two. With --private there is one."""

    def __init__(
        self,
        options: HardenOptions,
        pair: ModelPair,
        texts: HardeningRows,
        hardware: Hardware,
        times: StepTimes,
        fixed: int | None,
    ) -> None:
        self._options = options
        self._pair = pair
        self._texts = texts
        self._hardware = hardware
        self._model = model = pair.base.architecture
        self._times = times
        files = pair.base.weights.files
        self._model_bytes = sum(files[name].nbytes for name in files.names)
        self._reading_seconds = self._model_bytes / _FILE_BYTES_PER_SECOND

        courses = [self._course([fixed])] if fixed else [self._search(needed) for needed in range(1, model.depth + 1)]
        self._largest = max(course.largest for course in courses)
        seconds = [course.seconds for course in courses]
        middle = math.sqrt(min(seconds) * max(seconds))
        self.usual = min(courses, key=lambda course: abs(course.seconds - middle))
        self._least_disk = min(course.disk for course in courses)
        self._most_disk = max(course.disk for course in courses)

    def require_room(self, folder: Path, stored: int) -> None:
        """`stored` is the bytes that this run wrote there before it was stopped."""
        require_room(folder, self._least_disk - stored, "lower --train-tokens or --private")

    def sentence(self, folder: Path) -> str:
        memory = self._memory()
        text = (
            f"Estimate: about {duration(self.usual.seconds)} without benchmarks, "
            f"{memory / 2**30:.1f} GiB of memory per process, and {disk_size(self._most_disk)} of disk."
        )
        if memory > (free := free_bytes(self._hardware.world.device)):
            text += f" Only {free / 2**30:.1f} GiB of memory is free: try --private, --recompute or torchrun."
        if self._most_disk > (free := free_disk(folder)):
            text += f" Only {disk_size(free)} of disk is free, which may not last."
        return text

    def _search(self, needed: int) -> _Course:
        """If it takes `needed` layers to keep enough."""
        depth = self._model.depth
        before = [depth] if self._pair.tuned is None else []
        tried = tried_prefixes(depth, needed)
        if not has_trials(self._options, self._texts.tokens):
            return self._course([*before, *tried])
        return self._course([*before, min(needed, depth - 1)], tried if depth > 2 else ())

    def _course(self, prefixes: list[int], trials: Sequence[int] = ()) -> _Course:
        """The numbers of layers that it trains in full, and those that it tries in a short run."""
        if self._options.curve:
            prefixes = list(dict.fromkeys([*prefixes, *curve_prefixes(self._model.depth)]))
        work = {
            SAMPLING: self._sampling(),
            TEACHING: self._teaching(),
            TRAINING: self._training(prefixes, trials),
            SCORING: self._scoring(prefixes, trials),
            # The written model is read back, and compared with the base.
            "writing": Work(1, 4 * self._reading_seconds),
        }
        return _Course(work, self._disk(prefixes), max([*prefixes, *trials]))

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

    def _training(self, prefixes: list[int], trials: Sequence[int]) -> Work:
        options = self._options
        tokens = self._texts.tokens
        runs: list[tuple[int, float]] = [(count, options.training.epochs * tokens) for count in prefixes]
        if trials:
            runs += [(count, probe_tokens(options, tokens)) for count in trials]
            runs.append((trials[-1], _CHANCE_OF_A_SECOND_RUN * options.training.epochs * tokens))
        if not options.training.learning_rate:
            runs += [((trials or prefixes)[0], probe_tokens(options, tokens))] * USUAL_PROBES
        times = self._times
        # The logits, the gradient of the states, and the teacher's logits.
        head = times.head * (2 if options.from_base else 3)
        seconds = 0.0
        for count, run_tokens in runs:
            steps = run_tokens / step_tokens(options, tokens)
            seconds += run_tokens * (times.training(trained=count / self._model.depth) + head)
            seconds += steps * self._trained(count) * times.update + self._reading_seconds
        return Work(sum(run_tokens for _, run_tokens in runs), seconds)

    def _scoring(self, prefixes: list[int], trials: Sequence[int]) -> Work:
        # The base, the fine-tune and each run. Then each of those prefixes untrained, and each quarter untrained.
        models = 2 + len(prefixes) + len(trials)
        if not self._options.from_base:
            models += len({*prefixes, *trials, *quarter_prefixes(self._model.depth)})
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
