"""Every change made to lm-eval, datasets and evaluate. The names are those of the pinned lm-eval version.

The patches are process-wide while they last, and each is undone on the way out.
"""

import logging
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import datasets
import evaluate
import lm_eval.api.model
import lm_eval.api.task
import lm_eval.models.huggingface
import numpy as np
import torch
from lm_eval.filters import build_filter_ensemble

from holdback.core.errors import InputError
from holdback.decide.lm_eval.catalogue import data_folder
from holdback.decide.lm_eval.sandbox import Sandbox

PYTHON_SEED = 0
HARNESS_SEED = 1234
# Each keeps, for the life of the process, the code_eval metric that it got when it was first imported.
_CODE_MODULES = [f"lm_eval.tasks.{task}.utils" for task in ("humaneval", "humaneval_infilling", "mbpp")]


class CodeNotAllowedError(Exception):
    """A task asked to run generated code, and the user has not agreed to that."""


class CodeMetric:
    """Stands in for evaluate's code_eval, which would run programs with the user's rights."""

    def __init__(self, sandbox: Sandbox | None) -> None:
        self._sandbox = sandbox
        self.used = False

    def compute(
        self, references: Sequence[str], predictions: Sequence[Sequence[str]], k: Sequence[int]
    ) -> tuple[dict[str, float], None]:
        if self._sandbox is None:
            raise CodeNotAllowedError
        self.used = True
        passed = [
            fmean([self._sandbox.passes(f"{program}\n{tests}") for program in programs])
            for tests, programs in zip(references, predictions, strict=True)
        ]
        return {"pass@1": fmean(passed)}, None


@contextmanager
def sandboxed_code(sandbox: Sandbox | None) -> Iterator[CodeMetric]:
    """Tasks loaded inside run their programs in the sandbox from then on. They try one as they load."""
    metric = CodeMetric(sandbox)
    load = evaluate.load

    def load_metric(path: str, *arguments: Any, **options: Any) -> Any:
        return metric if path == "code_eval" else load(path, *arguments, **options)

    earlier = {name: sys.modules.pop(name) for name in _CODE_MODULES if name in sys.modules}
    try:
        with mock.patch.object(evaluate, "load", load_metric):
            yield metric
    finally:
        for name in _CODE_MODULES:
            sys.modules.pop(name, None)
        sys.modules.update(earlier)


@contextmanager
def local_datasets(data: Path) -> Iterator[None]:
    """Read data sets from folders under `data`, and never from the hub."""
    load = datasets.load_dataset

    def load_local(path: str, name: str | None = None, **options: Any) -> Any:
        folder = data / data_folder(path, name)
        if not folder.is_dir():
            raise InputError(
                f"--benchmark-data has no folder {folder}",
                f"Put a copy of {path} there, or leave out --benchmark-data to download it.",
            )
        return load(str(folder.resolve()), name, **options)

    with (
        mock.patch.object(datasets, "load_dataset", load_local),
        mock.patch.object(datasets.config, "HF_HUB_OFFLINE", True),
    ):
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Keep stdout for the result, and stderr free of a progress bar for each of a hundred subtasks."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        for module in (lm_eval.api.model, lm_eval.api.task, lm_eval.models.huggingface):
            stack.enter_context(mock.patch.object(module, "tqdm", partial(_hidden_bar, module.tqdm)))
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        logger = logging.getLogger("lm_eval")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield


@contextmanager
def weights_left_alone(model: Any) -> Iterator[None]:
    """lm-eval ties the head to the embedding again, which would overwrite a head that was trained apart."""
    with mock.patch.object(model, "tie_weights"):
        yield


@contextmanager
def harness_seeds(device: torch.device | None = None) -> Iterator[None]:
    """The seeds of lm-eval's own command line, without disturbing the caller's generators."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(PYTHON_SEED)
        np.random.seed(HARNESS_SEED)
        # torch.manual_seed would also reseed accelerators that the model is not on.
        torch.default_generator.manual_seed(HARNESS_SEED)
        if device is not None and device.type != "cpu":
            accelerator = torch.get_device_module(device)
            stack.callback(accelerator.set_rng_state, accelerator.get_rng_state(device), device)
            accelerator.set_rng_state(torch.Generator(device).manual_seed(HARNESS_SEED).get_state(), device)
        yield


def accept_right_bbh_answers(task: Any) -> None:
    """As shipped, " True" does not match "True", and the stop string "Q" cuts the answer "(Q)" short."""
    task._filters = [build_filter_ensemble("none", [("remove_whitespace", None), ("take_first", None)])]
    options = task.config.generation_kwargs
    options["until"] = ["Q:" if stop == "Q" else stop for stop in options["until"]]


def _hidden_bar(progress_bar: Any, *arguments: Any, **options: Any) -> Any:
    return progress_bar(*arguments, **{**options, "disable": True})
