"""The attack from end to end on a tiny trained model, against plain transformers."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from holdback.core.cache import Cache
from holdback.core.countdown import Countdown
from holdback.core.errors import InputError
from holdback.core.option_groups import LoadOptions
from holdback.core.progress import Progress
from holdback.data import load_corpus
from holdback.decide.distillation.answers import within_quota
from holdback.decide.distillation.forecast import DistilForecast, WorkKinds
from holdback.decide.distillation.run import distil
from holdback.decide.distillation.settings import DistilSettings
from holdback.decide.distillation.student import Student
from holdback.model.opening import open_model
from holdback.training.trainer import DivergedError, Trainer
from tests.support import gguf_files, plain, plain_student, tiny

ROWS = 6
FULL = DistilSettings(tokens=500, scoring_rows=ROWS, enough=1)
QUICK = DistilSettings(tokens=1000, scoring_rows=ROWS, quick=True, enough=1)


@pytest.fixture(scope="module")
def case(trained, tmp_path_factory):
    victim = open_model(str(trained.victim), LoadOptions(device="cpu"))
    examples = load_corpus([str(trained.data)], victim.tokenizer, rows=200, max_tokens=64, seed=0).examples
    base = Student.named(str(trained.base), victim)

    def run(settings, student=base, cache=None, rows=examples, **more):
        folder = tmp_path_factory.mktemp("cache")
        cache = cache or Cache(folder, folder)
        return distil(victim, student, rows, settings, cache, **more), cache

    networks = {"teacher": plain.load(trained.victim), "start": plain.load(trained.base)}
    return SimpleNamespace(victim=victim, base=base, examples=examples, run=run, **networks)


@pytest.fixture(scope="module")
def full(case, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # The search among many passes would take most of the time.
        patch.setattr("holdback.decide.distillation.search._MOST_PASSES", 2)
        result, cache = case.run(FULL, keep=tmp_path_factory.mktemp("kept") / "student")
    scoring, answers = plain_student.cached_answers(cache, ROWS)
    return SimpleNamespace(result=result, cache=cache, scoring=scoring, answers=answers)


@pytest.fixture(scope="module")
def quick(case):
    return case.run(QUICK)


def test_the_recovery_is_that_of_the_saved_student_by_whole_distributions(case, full):
    wanted, start = (plain_student.log_probabilities(each, full.scoring) for each in (case.teacher, case.start))
    assert full.result.start_divergence == pytest.approx(plain_student.divergence(wanted, start), rel=1e-3)
    recovery = plain_student.recovery_of(case.teacher, case.start, full.scoring)
    (point,) = full.result.curve
    assert point.recovery == pytest.approx(recovery(plain.load(full.result.saved)), abs=1e-3)
    assert point.searched
    assert point.low < point.recovery < point.high


def test_the_student_is_no_weaker_than_a_plain_loop_on_the_same_answers(case, full):
    recovery = plain_student.recovery_of(case.teacher, case.start, full.scoring)
    students = [plain_student.train(case.start, full.answers, 500, rate) for rate in (1e-3, 3e-3, 1e-2)]
    assert full.result.curve[0].recovery >= max(map(recovery, students)) > 0.1


def test_answers_have_the_models_log_probabilities_and_fit_the_quota(case, full):
    paid = within_quota(full.answers, 500)
    assert 500 - max(len(each.prompt) for each in full.answers) <= sum(each.tokens for each in paid) <= 500
    assert not {each.prompt for each in full.scoring} & {each.prompt for each in full.answers}
    wanted = plain_student.log_probabilities(case.teacher, paid)
    top_ids = torch.tensor([ids for each in paid for ids in each.top_ids])
    top_logprobs = torch.tensor([values for each in paid for values in each.top_logprobs])
    torch.testing.assert_close(top_logprobs, wanted.topk(5).values, atol=1e-4, rtol=0)
    torch.testing.assert_close(top_logprobs, wanted.gather(1, top_ids), atol=1e-4, rtol=0)


def test_greedy_answers_are_the_likeliest_and_teach_a_student(case, full):
    scoring, answers = plain_student.cached_answers(full.cache, ROWS, "greedy")
    likeliest = plain_student.log_probabilities(case.teacher, scoring + answers).argmax(-1)
    assert likeliest.tolist() == [token for each in scoring + answers for token in each.ids]
    assert len({each.prompt for each in answers}) == len(answers)
    assert full.result.greedy_curve[0].recovery > 0.1


def test_an_interrupted_run_goes_on_to_the_same_result(case, quick, tmp_path, monkeypatch):
    trainings = []
    run_to = Trainer.run_to

    def stopping_at_the_second(*arguments):
        trainings.append(1)
        if len(trainings) == 2:
            raise KeyboardInterrupt
        run_to(*arguments)

    monkeypatch.setattr(Trainer, "run_to", stopping_at_the_second)
    cache = Cache(tmp_path, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        case.run(QUICK, cache=cache)
    monkeypatch.setattr("holdback.model.answerer.decode", None)
    assert case.run(QUICK, cache=cache)[0] == quick[0]
    assert len(trainings) == 3


def test_a_bias_changes_the_answers_to_learn_from_and_not_those_to_score_on(case, quick):
    token = case.victim.tokenizer.convert_tokens_to_ids("e")
    _, cache = case.run(replace(QUICK, tokens=200, logit_bias={token: -100.0}))
    scoring, answers = plain_student.cached_answers(cache, ROWS)
    plain_scoring, plain_answers = plain_student.cached_answers(quick[1], ROWS)
    assert [each.ids for each in scoring] == [each.ids for each in plain_scoring]
    assert any(token in each.ids for each in plain_answers)
    assert not any(token in each.ids for each in answers)


def test_given_answers_to_the_scoring_prompts_are_left_out(case, quick):
    scoring, answers = plain_student.cached_answers(quick[1], ROWS)
    result, _ = case.run(replace(QUICK, tokens=500), answers=scoring + answers)
    assert result.curve[0].recovery == pytest.approx(quick[0].curve[0].recovery, abs=1e-3)


def test_a_student_with_another_tokenizer_and_a_short_context_learns_from_the_text(case, tmp_path):
    tokenizer = gguf_files.letter_pair_tokenizer()
    network = tiny.perturbed(tiny.config_of("gpt2", vocab_size=len(tokenizer), n_positions=24, num_hidden_layers=1))
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path)
    result, _ = case.run(QUICK, Student.named(str(tmp_path), case.victim))
    assert (result.same_tokenizer, result.top_logprobs) == (False, 0)
    assert 0 < result.curve[0].recovery < result.curve[1].recovery < 0.5
    assert result.check is not None


def test_a_model_is_no_student_of_itself(case, trained):
    result, _ = case.run(FULL, Student.named(str(trained.victim), case.victim))
    assert (result.check, result.curve, result.tokens_to_50) == ("nothing-to-copy", (), None)


def test_the_forecast_counts_the_point_with_free_prompts_and_searches_there(case):
    forecast = DistilForecast(case.victim, case.base)
    point = WorkKinds(greedy=False).point
    paid, free = (forecast.work(DistilSettings(tokens=8000, free_prompts=each)) for each in (False, True))
    assert point(3) not in paid
    assert free[point(2)].seconds < paid[point(2)].seconds < free[point(3)].seconds


def test_the_countdown_hears_of_about_the_work_that_was_forecast(case):
    settings = replace(QUICK, tokens=500, free_prompts=True)
    work = DistilForecast(case.victim, case.base).work(settings)
    # No bar moves so soon after it appears that its work would count as stored.
    progress = Progress(shown=False, clock=itertools.count().__next__)
    countdown = Countdown(work, progress)
    result, _ = case.run(settings, progress=progress, countdown=countdown)
    assert len(result.curve) == 2
    assert countdown.work.keys() == countdown.paces.keys()
    assert countdown.seconds_left() == 0
    first = WorkKinds(greedy=False).point(0)
    assert 1 / 2 < countdown.paces[first].timed / work[first].amount < 2


def diverge(*_):
    raise DivergedError


@pytest.mark.parametrize(("run_to", "check"), [(lambda *_: None, "did-not-learn"), (diverge, "diverged")])
def test_a_broken_trainer_is_no_evidence(case, monkeypatch, run_to, check):
    monkeypatch.setattr(Trainer, "run_to", run_to)
    result, _ = case.run(replace(QUICK, tokens=200))
    assert (result.check, result.tokens_to_50) == (check, None)


def test_too_few_prompts_are_refused(case):
    with pytest.raises(InputError, match="only 1 different prompts"):
        case.run(FULL, rows=case.examples[:1] * 20)
