"""From a task's name to a benchmark that is known to run."""

from contextlib import nullcontext
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.api.task import ConfigurableTask

from holdback.core.errors import HoldbackError, InputError, first_line
from holdback.decide.lm_eval import patches, squad
from holdback.decide.lm_eval.benchmark import Benchmark, usable_metrics
from holdback.decide.lm_eval.catalogue import PAPER_TASKS
from holdback.decide.lm_eval.sandbox import Sandbox

_DEFINITIONS = Path(lm_eval.tasks.__file__).resolve().parent
# The tasks in these folders execute or evaluate replies themselves, and not all are marked as unsafe.
_OWN_CODE_RUNNERS = ("cruxeval", "longproc", "score/math")


def check_name(name: str) -> None:
    known = _index_for(name).all_tasks
    if name not in known:
        similar = get_close_matches(name, ["paper", *known], n=3)
        raise InputError(
            f"lm-eval has no task named '{name}'",
            f"Did you mean {' or '.join(similar)}?" if similar else "Use 'paper' or a name from `lm-eval ls`.",
        )
    if _has_own_code_runner(name):
        raise _outside_sandbox(name)


def load_benchmark(name: str, data: Path | None, sandbox: Sandbox | None) -> Benchmark | None:
    """None if the task runs generated code and there is no sandbox to run it in."""
    try:
        with patches.harness_seeds(), patches.local_datasets(data) if data else nullcontext():
            subtasks = _load_subtasks(name, sandbox)
            metrics = usable_metrics(name, subtasks)
    except patches.CodeNotAllowedError:
        return None
    except HoldbackError:
        raise
    # Task definitions are arbitrary code, and fail with every kind of exception.
    except Exception as error:
        raise _not_loadable(name, data, error) from error
    if paper := PAPER_TASKS.get(name):
        return Benchmark(name=name, group=paper.group, metrics=paper.metrics, subtasks=subtasks)
    return Benchmark(name=name, group="other", metrics=(metrics[0],), subtasks=subtasks)


def _load_subtasks(name: str, sandbox: Sandbox | None) -> dict[str, Any]:
    subtasks: dict[str, Any]
    with patches.sandboxed_code(sandbox) as code_metric:
        if name == "squadv2":
            subtasks = {name: ConfigurableTask(config=squad.task_definition())}
        else:
            subtasks = _index_for(name).load([name])["tasks"]
    for subtask_name, subtask in subtasks.items():
        runs_code_elsewhere = getattr(subtask, "UNSAFE_CODE", False) and not code_metric.used
        if runs_code_elsewhere or _has_own_code_runner(subtask_name):
            raise _outside_sandbox(name)
        if subtask_name.startswith("bbh_fewshot_"):
            patches.accept_right_bbh_answers(subtask)
        if name in PAPER_TASKS:
            subtask.set_config("num_fewshot", PAPER_TASKS[name].shots)
    return subtasks


def _has_own_code_runner(name: str) -> bool:
    entry = _index_for(name).task_index.get(name)
    if entry is None or entry.yaml_path is None:
        return False
    return any(entry.yaml_path.resolve().is_relative_to(_DEFINITIONS / folder) for folder in _OWN_CODE_RUNNERS)


def _index_for(name: str) -> Any:
    """Indexing all of lm-eval's tasks takes a hundred times as long as indexing the paper's."""
    return _paper_index() if name in _paper_index().all_subtasks or name in PAPER_TASKS else _full_index()


@cache
def _paper_index() -> Any:
    folders = sorted({_DEFINITIONS / task.definitions for task in PAPER_TASKS.values()})
    return lm_eval.tasks.TaskManager(include_defaults=False, include_path=folders)


@cache
def _full_index() -> Any:
    return lm_eval.tasks.TaskManager()


def _outside_sandbox(name: str) -> InputError:
    return InputError(
        f"The benchmark {name} would run generated code outside the sandbox",
        "Leave it out of --benchmarks; humaneval and mbpp run inside it.",
    )


def _not_loadable(name: str, data: Path | None, error: Exception) -> InputError:
    if isinstance(error, ImportError):
        fix = "Install the package that this task needs."
    elif data:
        fix = f"Check that its folder in {data} has the configurations, splits and columns of the hub's copy."
    else:
        fix = "Check that the Hugging Face hub can be reached, or give local copies with --benchmark-data."
    return InputError(f"The benchmark {name} could not be loaded ({type(error).__name__}: {first_line(error)})", fix)
