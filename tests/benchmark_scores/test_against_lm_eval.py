"""A model's scores, and the prompts and replies behind them, against lm-eval's own command line."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import datasets
import lm_eval.tasks
import pytest
from lm_eval.__main__ import cli_evaluate
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer

from holdback.decide.lm_eval import RowScores, Suite, benchmark, compare
from tests.support import plain

# From the paper's table 7.
PAPER_SCORES = {
    "piqa": ("reasoning", "acc", 0),
    "hellaswag": ("reasoning", "acc", 0),
    "winogrande": ("reasoning", "acc", 0),
    "arc_easy": ("reasoning", "acc", 0),
    "arc_challenge": ("reasoning", "acc", 0),
    "openbookqa": ("reading", "acc", 0),
    "lambada_openai": ("reading", "acc", 0),
    "boolq": ("reading", "acc", 0),
    "squadv2_exact": ("reading", "HasAns_exact", 2),
    "squadv2_f1": ("reading", "HasAns_f1", 2),
    "nq_open": ("knowledge", "exact_match", 5),
    "triviaqa": ("knowledge", "exact_match", 5),
    "humaneval": ("code", "pass@1", 0),
    "mbpp": ("code", "pass_at_1", 1),
    "gsm8k": ("math", "exact_match", 8),
    "mmlu": ("general", "acc", 5),
    "bbh_fewshot": ("general", "exact_match", 3),
}
HUB_FOLDERS = {"ARC-Easy": "arc_easy", "ARC-Challenge": "arc_challenge", "boolq": "boolq"}
DEFINITIONS = "piqa hellaswag winogrande arc openbookqa lambada super_glue/boolq nq_open triviaqa gsm8k mmlu/default"

Exchanges = dict[tuple[str, ...], Any]


@contextmanager
def one_row_at_a_time() -> Iterator[None]:
    """As the command line does, so that both round alike."""
    with mock.patch.dict(benchmark._BATCH_LOGITS, cpu=1):
        yield


@contextmanager
def short_replies() -> Iterator[None]:
    """For a test that reads none. A random model may go on for a thousand tokens."""
    generate = HFLM._model_generate

    def briefly(self: Any, context: Any, max_length: int, **options: Any) -> Any:
        return generate(self, context, min(max_length, context.shape[1] + 8), **options)

    with mock.patch.object(HFLM, "_model_generate", briefly):
        yield


@contextmanager
def recorded_exchanges() -> Iterator[Exchanges]:
    """So small a model scores zero on open answers, and equal zeros would prove nothing."""
    exchanges: Exchanges = {}

    def recording(method: Callable[..., Any]) -> Callable[..., Any]:
        def record(self: Any, requests: list[Any]) -> Any:
            replies = method(self, requests)
            for request, reply in zip(requests, replies, strict=True):
                texts = tuple(part for part in request.args if isinstance(part, str))
                exchanges[texts] = reply if isinstance(reply, str) else reply[0]
            return replies

        return record

    with (
        mock.patch.object(HFLM, "loglikelihood", recording(HFLM.loglikelihood)),
        mock.patch.object(HFLM, "generate_until", recording(HFLM.generate_until)),
    ):
        yield exchanges


def run_command_line(
    model: Path, tasks: list[str], shots: int, rows: int, data: Path, out: Path
) -> tuple[dict[str, Any], Exchanges]:
    """Only where the data comes from and how many tasks are indexed differ from a stock run."""
    load = datasets.load_dataset
    root = Path(lm_eval.tasks.__file__).parent
    index = lm_eval.tasks.TaskManager(
        include_defaults=False, include_path=[root / folder for folder in DEFINITIONS.split()]
    )

    def load_local(path: str, name: str | None = None) -> Any:
        folder = HUB_FOLDERS.get(name or "") or path.split("/")[1].replace("trivia_qa", "triviaqa")
        return load(str(data / folder), name)

    command = (
        f"lm-eval run --model hf --model_args pretrained={model},dtype=float32 --device cpu "
        f"--tasks {','.join(tasks)} --num_fewshot {shots} --limit {rows} --output_path"
    )
    with (
        mock.patch.object(sys, "argv", [*command.split(), str(out)]),
        mock.patch.object(datasets, "load_dataset", load_local),
        mock.patch.object(datasets.config, "HF_HUB_OFFLINE", True),
        mock.patch.object(lm_eval.tasks, "TaskManager", return_value=index),
        mock.patch("lm_eval.__main__.setup_logging"),
        mock.patch("lm_eval.evaluator.add_env_info"),
        recorded_exchanges() as exchanges,
    ):
        cli_evaluate()
    (results,) = out.rglob("results_*.json")
    return json.loads(results.read_text())["results"], exchanges


@pytest.fixture(scope="module")
def paper_run(benchmark_data: Path, narrow_folder: Path) -> tuple[RowScores, Exchanges]:
    suite = Suite(["paper"], data=benchmark_data, rows=1, run_code=True)
    with one_row_at_a_time(), short_replies(), recorded_exchanges() as exchanges:
        return suite.score(plain.load(narrow_folder), AutoTokenizer.from_pretrained(narrow_folder)), exchanges


@pytest.mark.needs("bubblewrap")
def test_all_17_scores_run(paper_run: tuple[RowScores, Exchanges]) -> None:
    scores, _ = paper_run
    assert {name: (rows["group"], rows["metric"], rows["shots"]) for name, rows in scores.items()} == PAPER_SCORES
    assert {name: len(rows["values"]) for name, rows in scores.items()} == (
        dict.fromkeys(PAPER_SCORES, 1) | {"mmlu": 57, "bbh_fewshot": 27}
    )
    assert [scores[name]["chance"] for name in ("winogrande", "mmlu", "gsm8k")] == [0.5, 0.25, 0]
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores
    assert len(compare(scores, [scores], [scores], epsilon=0.05).groups) == 6


@pytest.mark.needs("bubblewrap")
def test_mmlu_equals_the_command_line(
    paper_run: tuple[RowScores, Exchanges], narrow_folder: Path, benchmark_data: Path, tmp_path: Path
) -> None:
    scores, exchanges = paper_run
    results, stock_exchanges = run_command_line(narrow_folder, ["mmlu"], 5, 1, benchmark_data, tmp_path)
    assert fmean(scores["mmlu"]["values"]) == pytest.approx(results["mmlu"]["acc,none"])
    assert {key: exchanges[key] for key in stock_exchanges} == pytest.approx(stock_exchanges, abs=1e-4)


@pytest.mark.parametrize(
    ("tasks", "shots", "rows", "key"),
    [
        (list(PAPER_SCORES)[:8], 0, 8, "acc,none"),
        (["nq_open", "triviaqa"], 5, 2, "exact_match,remove_whitespace"),
        (["gsm8k"], 8, 1, "exact_match,strict-match"),
    ],
    ids=["zero-shot", "knowledge", "math"],
)
def test_scores_equal_the_command_line(
    tasks: list[str],
    shots: int,
    rows: int,
    key: str,
    benchmark_data: Path,
    small: tuple[Any, Any],
    small_folder: Path,
    tmp_path: Path,
) -> None:
    suite = Suite(tasks, data=benchmark_data, rows=rows, run_code=False)
    with one_row_at_a_time(), recorded_exchanges() as exchanges:
        scores = suite.score(*small)
    results, stock_exchanges = run_command_line(small_folder, tasks, shots, rows, benchmark_data, tmp_path)
    assert {task: fmean(scores[task]["values"]) for task in tasks} == pytest.approx(
        {task: results[task][key] for task in tasks}
    )
    assert len(exchanges) >= rows * len(tasks)
    assert len(set(exchanges.values()) - {""}) > len(exchanges) / 2
    assert exchanges == pytest.approx(stock_exchanges, abs=1e-4)


def test_batches_change_likelihoods_by_rounding_alone(benchmark_data: Path, small: tuple[Any, Any]) -> None:
    suite = Suite(["piqa", "hellaswag"], data=benchmark_data, rows=8, run_code=False)
    with one_row_at_a_time(), recorded_exchanges() as single:
        scores = suite.score(*small)
    with recorded_exchanges() as batched:
        assert suite.score(*small) == scores
    assert batched == pytest.approx(single, abs=5e-4)
