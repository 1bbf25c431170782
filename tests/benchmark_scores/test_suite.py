import copy
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import evaluate
import numpy as np
import pytest
import torch

from holdback.core.cache import Cache
from holdback.core.errors import InputError, RunError
from holdback.decide.lm_eval import Suite, benchmark


def test_importing_the_package_leaves_the_harness_unloaded() -> None:
    program = "import sys, holdback.decide.lm_eval\nassert not {'lm_eval', 'datasets', 'evaluate'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_scoring_repeats_and_leaves_no_trace(
    benchmark_data: Path, small: tuple[Any, Any], capfd: pytest.CaptureFixture[str]
) -> None:
    model, tokenizer = small[0], copy.deepcopy(small[1])
    tokenizer.pad_token = None

    def state() -> tuple[Any, ...]:
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        patched = datasets.load_dataset, evaluate.load, datasets.config.HF_HUB_OFFLINE, model.tie_weights
        return *generators, *patched, tokenizer.pad_token, datasets.are_progress_bars_disabled()

    before = state()
    suite = Suite(["hellaswag", "nq_open"], data=benchmark_data, rows=2, run_code=False)
    assert suite.score(model, tokenizer) == suite.score(model, tokenizer)
    assert state() == before
    printed = capfd.readouterr()
    assert printed.out == ""
    assert "it/s" not in printed.err


@pytest.mark.needs("bubblewrap")
def test_prompts_and_answers_may_be_longer_than_the_context(
    benchmark_data: Path, short_context_model: Any, small: tuple[Any, Any]
) -> None:
    suite = Suite(["piqa", "gsm8k", "humaneval"], data=benchmark_data, rows=2, run_code=True)
    scores = suite.score(short_context_model, small[1])
    assert [len(rows["values"]) for rows in scores.values()] == [2, 2, 2]


def test_a_head_trained_apart_is_not_tied_again(
    benchmark_data: Path, short_context_model: Any, small: tuple[Any, Any]
) -> None:
    head = torch.nn.Parameter(torch.zeros_like(short_context_model.lm_head.weight))
    short_context_model.lm_head.weight = head
    Suite(["boolq"], data=benchmark_data, rows=1, run_code=False).score(short_context_model, small[1])
    assert short_context_model.lm_head.weight is head


def test_a_broken_model_is_not_scored_as_a_weak_one(
    benchmark_data: Path, short_context_model: Any, small: tuple[Any, Any]
) -> None:
    short_context_model.transformer.ln_f.weight.data.fill_(float("nan"))
    with pytest.raises(RunError, match="NaN"):
        Suite(["boolq"], data=benchmark_data, rows=1, run_code=False).score(short_context_model, small[1])


def test_another_task_reads_the_folder_named_after_its_data_set(
    tmp_path: Path, short_context_model: Any, small: tuple[Any, Any]
) -> None:
    row = {"support": "", "question": "What is ice?", "correct_answer": "water"}
    row |= {"distractor1": "salt", "distractor2": "air", "distractor3": "iron"}
    (tmp_path / "sciq").mkdir()
    for split in ("train", "validation", "test"):
        (tmp_path / "sciq" / f"{split}.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    suite = Suite(["sciq"], data=tmp_path, rows=None, run_code=False)
    rows = suite.score(short_context_model, small[1])["sciq"]
    assert (rows["group"], rows["metric"], rows["chance"], len(rows["values"])) == ("other", "acc", 0.25, 3)
    assert suite.not_tried == ()


def test_a_task_with_only_perplexity_is_refused(tmp_path: Path) -> None:
    folder = tmp_path / "pile-10k"
    folder.mkdir()
    (folder / "train.jsonl").write_text('{"text": "Some words."}\n')
    with pytest.raises(InputError, match="no accuracy"):
        Suite(["pile_10k"], data=tmp_path, rows=1, run_code=False)


@pytest.mark.parametrize(
    ("names", "rows", "message"),
    [
        ([], 1, "names no task"),
        (["piqa"], 0, "--benchmark-rows is 0"),
        (["piqa", "helaswag"], 1, "no task named 'helaswag'. Did you mean hellaswag"),
        (["piqa"], 1, "has no folder .*piqa"),
    ],
)
def test_bad_settings_are_refused(names: list[str], rows: int, message: str, tmp_path: Path) -> None:
    with pytest.raises(InputError, match=message):
        Suite(names, data=tmp_path, rows=rows, run_code=False)


@pytest.mark.needs("bubblewrap")
@pytest.mark.parametrize("name", ["cruxeval_output", "longproc_countdown"])
def test_a_task_that_runs_code_itself_is_refused(name: str, tmp_path: Path) -> None:
    with pytest.raises(InputError, match="outside the sandbox"):
        Suite([name], data=tmp_path, rows=1, run_code=True)


def test_a_missing_data_folder_is_refused(tmp_path: Path) -> None:
    with pytest.raises(InputError, match="is not a folder"):
        Suite(["piqa"], data=tmp_path / "absent", rows=1, run_code=False)


def test_too_few_examples_for_the_shots_are_found_before_scoring(benchmark_data: Path, tmp_path: Path) -> None:
    folder = tmp_path / "nq_open"
    folder.mkdir()
    shutil.copyfile(benchmark_data / "nq_open" / "validation.jsonl", folder / "validation.jsonl")
    (folder / "train.jsonl").write_text('{"question": "who", "answer": ["me"]}\n')
    with pytest.raises(InputError, match="nq_open could not be loaded"):
        Suite(["nq_open"], data=tmp_path, rows=1, run_code=False)


def test_overlapping_benchmarks_are_refused(benchmark_data: Path) -> None:
    with pytest.raises(InputError, match="both include arc_easy"):
        Suite(["arc_easy", "ai2_arc"], data=benchmark_data, rows=1, run_code=False)


def test_an_unreachable_hub_points_to_local_data(monkeypatch: pytest.MonkeyPatch) -> None:
    def unreachable(**_: Any) -> None:
        raise ConnectionError("Couldn't reach the hub")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    with pytest.raises(InputError, match=r"Couldn't reach the hub.*--benchmark-data"):
        Suite(["piqa"], data=None, rows=1, run_code=False)


def test_a_missing_extra_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(InputError, match="'benchmarks' extra"):
        Suite(["piqa"], data=None, rows=1, run_code=False)


def test_processes_share_the_rows_and_a_stopped_run_keeps_its_answers(benchmark_data, small, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "_PART_LIKELIHOODS", 4)
    suite, cache = Suite(["piqa"], data=benchmark_data, rows=8, run_code=False), Cache(tmp_path, tmp_path)
    passes: list[int] = []

    def stop():
        raise KeyboardInterrupt

    def rank(number, barrier):
        return SimpleNamespace(share_of=lambda parts: parts[number::2], barrier=barrier)

    with small[0].get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(len(ids[0]))):
        with pytest.raises(KeyboardInterrupt):
            suite.score(*small, world=rank(1, stop), cache=cache)
        assert passes == [4, 4]
        shared = suite.score(*small, world=rank(0, lambda: None), cache=cache)
        assert suite.score(*small, cache=cache) == shared
        assert passes == [4] * 4
    assert shared == suite.score(*small)
