"""The student's loss and scores, the search for its recipe, and the checks on a failure."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.decide.distillation.answers import Answer
from holdback.decide.distillation.checks import check_curve, check_student
from holdback.decide.distillation.measures import Disagreement, SampledDivergence
from holdback.decide.distillation.result import PricePoint, Recipe, tokens_to
from holdback.decide.distillation.search import Search, Try
from holdback.decide.distillation.student import Student, cheaper_objective, objective_for
from holdback.model.batches import Batch
from holdback.model.opening import open_model
from holdback.model.stitching import StitchedModel
from holdback.training.trainee import Hardware, Trainee
from tests.support import plain, plain_student, tiny

CPU = torch.device("cpu")
PROMPT = (5, 6, 7)


def opened(folder):
    return open_model(str(folder), LoadOptions(device="cpu"))


def trainee_of(model):
    return Trainee.of(StitchedModel.whole(model.weights), None, Hardware(ProcessGroup(CPU)))


def loss_of(trainee, objective, rows):
    return trainee.run(lambda: objective.loss(trainee, Batch.of(objective.rows, rows, CPU)))


def test_the_loss_on_top_log_probabilities_averages_to_the_whole_cross_entropy(tiny_folder):
    chances = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05])
    tokens = [20, 21, 22, 23, 24]
    top = {"top_ids": ((20, 21),), "top_logprobs": (tuple(chances[:2].log().tolist()),)}
    objective = objective_for([Answer(PROMPT, (token,), **top) for token in tokens])
    trainee = trainee_of(opened(tiny_folder()))
    losses = torch.stack([loss_of(trainee, objective, [row]).detach() for row in range(5)])
    own = plain_student.log_probabilities(plain.load(tiny_folder()), [Answer(PROMPT, (0,))])[0]
    assert float(chances @ losses) == pytest.approx(float(-chances @ own[tokens]), rel=1e-4)


def test_a_sample_of_a_large_vocabulary_gives_nearly_the_same_gradient(tmp_path):
    model = opened(tiny.save(tiny.perturbed(tiny.config_of("llama", vocab_size=16_384, num_hidden_layers=1)), tmp_path))
    answers = [Answer(PROMPT, row) for row in tiny.random_rows(4)]
    trainee = trainee_of(model)
    weight = trainee.trained["model.layers.0.mlp.down_proj.weight"]
    sampled = cheaper_objective(trainee, answers)(range(4))
    exact, cheap = (
        torch.autograd.grad(loss_of(trainee, each, range(4)), weight)[0] for each in (objective_for(answers), sampled)
    )
    assert len(sampled.sample.ids) < 16_384 / 5
    assert float((cheap - exact).norm() / exact.norm()) < 0.1


def test_the_measures_that_need_only_text_agree_with_plain_passes(trained):
    victim = opened(trained.victim)
    student = replace(Student.named(str(trained.base), victim), same_tokenizer=False)
    prompt, ids = (tuple(victim.tokenizer.encode(text)) for text in ("Ann ta", "kes the egg of Bob, so Bob"))
    wanted, own = (
        plain_student.log_probabilities(plain.load(each), [Answer(prompt, ids)])
        for each in (trained.victim, trained.base)
    )
    of_ids = (range(len(ids)), ids)
    answers = [Answer(prompt, ids, tuple(wanted[of_ids].tolist()))]
    trainee = trainee_of(student.model)
    gap = float((wanted - own)[of_ids].sum())
    assert SampledDivergence(victim, student, answers).gaps(trainee) == pytest.approx([gap], rel=1e-3)
    assert Disagreement(victim, student, answers).gaps(trainee) == [int((own.argmax(-1) != torch.tensor(ids)).sum())]


def test_a_loop_or_a_stock_phrase_in_greedy_answers_counts_once(tiny_folder):
    victim = opened(tiny_folder())
    student = Student.named(str(tiny_folder()), victim)
    loop = Answer(PROMPT, (20, 21) * 10)
    misses = plain_student.log_probabilities(plain.load(tiny_folder()), [loop]).argmax(-1) != torch.tensor(loop.ids)
    assert misses[5:].any()
    gaps = Disagreement(victim, student, [loop, loop]).gaps(trainee_of(victim))
    assert gaps.tolist() == [misses[:5].sum(), misses[:3].sum()]


def test_an_answer_longer_than_the_students_context_is_cut_for_both_models(tiny_folder, tmp_path):
    network = tiny.perturbed(tiny.config_of("gpt2", n_positions=16, num_hidden_layers=1))
    victim = opened(tiny_folder())
    student = replace(Student.named(str(tiny.save(network, tmp_path)), victim), same_tokenizer=False)
    ids = tuple(victim.tokenizer.encode("a" * 40))
    part = student.readable_part(Answer(ids[:3], ids, (-1.0,) * 40), victim)
    (read,) = student.reading([part], victim)
    assert 8 < len(read.ids) == len(part.logprobs) < read.tokens <= 16


def searched(gap_of, rate=3e-3, *, whole_fits=True):
    """The best recipe, where a recipe's gap is known and the start's is 1."""

    def attempt(_answers, _tokens, recipe):
        gap = gap_of(recipe)
        return Try(recipe, np.array([gap]) if math.isfinite(gap) else None)

    tutor = SimpleNamespace(start_gaps=lambda: np.ones(1), attempt=attempt)
    search = Search(tutor, [], 500, Recipe(lora_rank=16, learning_rate=rate, passes=2))
    search.vary_rate()
    search.vary_trained_part(whole_fits=whole_fits)
    search.vary_passes()
    return search.best.recipe


@pytest.mark.parametrize("first", [3e-3 / 81, 3e-3, 3e-3 * 81])
@pytest.mark.parametrize(("whole_fits", "rank"), [(True, 0), (False, 128)])
def test_the_search_finds_the_best_recipe_from_a_bad_rate(first, whole_fits, rank):
    def gap_of(recipe):
        distance = math.log(recipe.learning_rate / (3e-3 if recipe.lora_rank == 16 else 1e-3), 3)
        gap = 0.2 + 0.1 * abs(distance) + 0.1 * (recipe.lora_rank == 16) + 0.05 * abs(math.log2(recipe.passes / 8))
        return math.inf if distance > 2.5 else gap

    best = searched(gap_of, first, whole_fits=whole_fits)
    assert (best.lora_rank, best.learning_rate, best.passes) == (rank, pytest.approx(1e-3), 8)


def test_a_slightly_better_lower_rate_does_not_hide_a_far_better_higher_one():
    assert (
        searched(lambda recipe: 0.3 if recipe.learning_rate > 5e-3 else 0.9 + recipe.learning_rate).learning_rate > 5e-3
    )


def test_the_search_goes_on_down_past_rates_that_do_harm():
    assert searched(lambda recipe: 0.3 if recipe.learning_rate < 5e-5 else 2).learning_rate < 5e-5


def curve_of(*recoveries):
    return [
        PricePoint(tokens=500 * 4**n, recovery=each, stderr=0.01, low=each - 0.02, high=1, recipe=None, searched=True)
        for n, each in enumerate(recoveries)
    ]


VARIED = [Answer((number,), (1, 2, 3)) for number in range(9)]


@pytest.mark.parametrize(
    ("recoveries", "answers", "check"),
    [
        ((0.2, 0.3), VARIED, None),
        ((0.2, 0.3), VARIED * 2, None),
        ((0.02, 0.09), VARIED, "did-not-learn"),
        ((0.2, 0.3), VARIED * 3, "few-prompts"),
        ((0.2, 0.9), VARIED * 3, "few-prompts"),
        ((0.2, 0.3), [Answer((number,) * 10, (1, 2, 3)) for number in range(9)], "long-prompts"),
        ((0.2, 0.3, 0.3), VARIED, "stalled"),
        ((0.9, 0.9), VARIED * 3, None),
    ],
)
def test_a_failure_counts_only_if_the_student_was_learning_from_good_prompts(recoveries, answers, check):
    assert check_curve(curve_of(*recoveries), lambda _: answers) == check


def test_a_failure_counts_only_from_a_student_as_good_as_a_thiefs(tiny_folder, tmp_path):
    victim = opened(tiny_folder())
    alike = Student.named(str(tiny_folder()), victim)
    network = tiny.perturbed(tiny.config_of("llama", num_hidden_layers=1, hidden_size=16))
    assert check_student(alike, victim, 5) is None
    assert check_student(Student.named(str(tiny.save(network, tmp_path)), victim), victim, 5) == "small-student"
    assert check_student(replace(alike, same_tokenizer=False), victim, 5) == "unused-logprobs"
    assert check_student(replace(alike, same_tokenizer=False), victim, 0) is None


def test_the_price_is_interpolated_in_the_logarithm_of_the_tokens():
    curve = curve_of(0.25, 0.75)
    assert [tokens_to(share, curve) for share in (0.1, 0.5, 0.75, 0.8)] == [500, 1000, 2000, None]
