"""The benchmarks of one run, loaded once and then put to each model."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from holdback.core.cache import Cache
from holdback.core.errors import InputError, missing_extra
from holdback.core.option_groups import BenchmarkOptions
from holdback.decide.lm_eval.catalogue import expand
from holdback.decide.lm_eval.comparison import RowScores
from holdback.decide.lm_eval.sandbox import Sandbox

if TYPE_CHECKING:
    from holdback.core.process_group import ProcessGroup
    from holdback.decide.lm_eval.benchmark import Benchmark

_EXTRA_PACKAGES = ("lm_eval", "datasets", "evaluate", "accelerate")


class Suite:
    """Construction loads and tries every task, so that bad input is found before any training.

    Args:
        names: "paper" for the paper's 17 scores, and any lm-eval task, group or tag.
        data: A folder of local copies, or None to use the hub.
        rows: How many rows to take from the start of each task or subtask, or None for all.
        run_code: Whether generated programs may be run, in the sandbox.
    """

    not_tried: tuple[str, ...]

    def __init__(self, names: Sequence[str], *, data: Path | None, rows: int | None, run_code: bool) -> None:
        _check_settings(names, data, rows)
        sandbox = Sandbox() if run_code else None

        from holdback.decide.lm_eval.loading import check_name, load_benchmark
        from holdback.decide.lm_eval.patches import quiet

        tasks = expand(names)
        with quiet():
            for name in tasks:
                check_name(name)
            loaded = {name: load_benchmark(name, data, sandbox) for name in tasks}
        self._benchmarks = [benchmark for benchmark in loaded.values() if benchmark is not None]
        _check_no_overlap(self._benchmarks)
        self._rows = rows
        self.not_tried = _not_tried([name for name in tasks if loaded[name] is None], rows)

    @classmethod
    def of(cls, options: BenchmarkOptions) -> "Suite | None":
        if not options.tasks:
            return None
        data = Path(options.data).expanduser() if options.data else None
        return cls(options.tasks, data=data, rows=options.rows, run_code=options.run_generated_code)

    def score(
        self, model: Any, tokenizer: Any, *, world: "ProcessGroup | None" = None, cache: Cache | None = None
    ) -> RowScores:
        """Score a transformers causal language model, whole and in eval mode, on the device that it is on.

        `cache`, which must be this model's own, keeps the answers so far. With it, the processes of `world` share the
        work: all must call this, each with the whole model.
        """
        from holdback.decide.lm_eval.benchmark import HarnessModel
        from holdback.decide.lm_eval.patches import quiet

        scores: RowScores = {}
        with quiet():
            harness_model = HarnessModel(model, tokenizer, world, cache)
            for benchmark in self._benchmarks:
                scores |= benchmark.score(harness_model, self._rows)
        return scores


def _check_settings(names: Sequence[str], data: Path | None, rows: int | None) -> None:
    if not names:
        raise InputError("--benchmarks names no task", "Give 'paper' or the name of an lm-eval task.")
    if rows is not None and rows < 1:
        raise InputError(f"--benchmark-rows is {rows}", "Give 1 or more, or leave it out to use every row.")
    if data is not None and not data.is_dir():
        raise InputError(
            f"--benchmark-data {data} is not a folder", "Give the folder that holds one folder per data set."
        )
    if not all(map(find_spec, _EXTRA_PACKAGES)):
        raise missing_extra("benchmarks", "--benchmarks")


def _check_no_overlap(benchmarks: Sequence["Benchmark"]) -> None:
    """Rows that were counted twice would make the interval too narrow."""
    owners: dict[str, str] = {}
    for benchmark in benchmarks:
        for subtask in benchmark.subtasks:
            if (owner := owners.setdefault(subtask, benchmark.name)) != benchmark.name:
                raise InputError(
                    f"The benchmarks {owner} and {benchmark.name} both include {subtask}",
                    "Leave one of them out of --benchmarks.",
                )


def _not_tried(code_tasks: Sequence[str], rows: int | None) -> tuple[str, ...]:
    sentences = []
    if code_tasks:
        sentences.append(
            f"Benchmarks that execute generated code were not run: {', '.join(code_tasks)}. "
            "--run-generated-code allows them."
        )
    if rows is not None:
        sentences.append(f"Benchmark rows after the first {rows} of each task or subtask were not scored.")
    return tuple(sentences)
