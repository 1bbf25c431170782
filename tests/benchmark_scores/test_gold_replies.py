"""The scores that differ from lm-eval's own, on replies that are known to be right or wrong."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from holdback.decide.lm_eval import RowScores, Suite, benchmark, squad
from holdback.decide.lm_eval.benchmark import chance_level

Row = dict[str, Any]


class ScriptedModel(benchmark.BlankModel):
    def __init__(self, reply: Callable[[Row], str]) -> None:
        super().__init__()
        self.reply = reply
        self.prompts: list[str] = []

    def generate_until(self, requests: list[Any]) -> list[str]:
        replies = []
        for request in requests:
            prompt, options = request.args
            self.prompts.append(prompt)
            text = self.reply(request.doc)
            for stop in options["until"]:
                text = text.partition(stop)[0]
            replies.append(text)
        return replies


@pytest.fixture(autouse=True)
def models_are_not_wrapped(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(benchmark, "HarnessModel", lambda model, *_: model)


def score(suite: Suite, reply: Callable[[Row], str]) -> RowScores:
    return suite.score(ScriptedModel(reply), None)


def test_bbh_accepts_every_gold_reply(benchmark_data: Path) -> None:
    suite = Suite(["bbh_fewshot"], data=benchmark_data, rows=None, run_code=False)
    assert score(suite, lambda row: f" {row['target']}\nQ: And next?")["bbh_fewshot"]["values"] == [1] * 540
    assert not any(score(suite, lambda row: " perhaps")["bbh_fewshot"]["values"])


@pytest.mark.parametrize(
    ("question", "answer", "chance"),
    [("Options:\n(A) x\n(B) y\n(C) z", "(B)", 1 / 3), ("not True is", "False", 1 / 2), ("(1 + 2) =", "3", 0)],
)
def test_bbh_chance_follows_the_options(question: str, answer: str, chance: float) -> None:
    subtask = type("Subtask", (), {"OUTPUT_TYPE": "generate_until", "task_name": "bbh_fewshot_example"})
    assert chance_level(subtask, {"input": question, "target": answer}) == chance


def test_squad_rewards_answers_and_not_silence(benchmark_data: Path) -> None:
    suite = Suite(["squadv2"], data=benchmark_data, rows=None, run_code=False)
    model = ScriptedModel(lambda row: f" {row['answers']['text'][0]}\n\nTitle: Next")
    gold, silent = suite.score(model, None), score(suite, lambda row: "")
    for name in ("squadv2_exact", "squadv2_f1"):
        assert gold[name]["values"] == [1] * 228
        assert silent[name]["values"] == [0] * 228
    assert all(prompt.count("\n\nAnswer:") == 3 and prompt.endswith("Answer:") for prompt in model.prompts)


def test_squad_gives_partial_credit_against_the_best_answer() -> None:
    answers = ["Normandy", "the Duchy of Normandy"]
    assert squad.grade(" Duchy of NORMANDY.", answers) == {"HasAns_exact": 1, "HasAns_f1": 1}
    assert squad.grade("a duchy of France", answers) == {"HasAns_exact": 0, "HasAns_f1": pytest.approx(2 / 3)}


def test_gsm8k_reads_the_final_answer(benchmark_data: Path) -> None:
    suite = Suite(["gsm8k"], data=benchmark_data, rows=5, run_code=False)
    assert score(suite, lambda row: f" {row['answer']}")["gsm8k"]["values"] == [1] * 5


@pytest.mark.needs("bubblewrap")
@pytest.mark.parametrize(
    ("task", "solution", "wrong"),
    [("humaneval", "canonical_solution", "    return None\n"), ("mbpp", "code", "x = 1\n")],
)
def test_code_passes_only_when_its_tests_do(task: str, solution: str, wrong: str, benchmark_data: Path) -> None:
    suite = Suite([task], data=benchmark_data, rows=5, run_code=True)
    assert score(suite, lambda row: row[solution])[task]["values"] == [1] * 5
    assert score(suite, lambda row: wrong)[task]["values"] == [0] * 5
    assert score(suite, lambda row: wrong + "import os; os._exit(0)\n")[task]["values"] == [0] * 5


@pytest.mark.needs("bubblewrap")
def test_one_suite_allowing_code_does_not_allow_it_for_the_next(benchmark_data: Path) -> None:
    Suite(["humaneval", "mbpp"], data=benchmark_data, rows=1, run_code=True)
    suite = Suite(["humaneval", "mbpp"], data=benchmark_data, rows=None, run_code=False)
    assert score(suite, lambda row: "") == {}
    (sentence,) = suite.not_tried
    assert "humaneval, mbpp" in sentence
    assert "--run-generated-code" in sentence
