"""`plan` from end to end, against whole models and plain loops."""

import copy
import json
import shutil

import numpy as np
import pytest

import holdback
from holdback.core.option_groups import LoadOptions
from holdback.decide.plan import resilience
from holdback.decide.plan import resilience as selection
from holdback.decide.plan.options import PlanOptions
from holdback.model.opening import open_model
from holdback.model.scoring import score_models
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit
from holdback.reports import render_page
from tests.support import plain, tiny
from tests.support.opening import examples_of, victim_of


def inputs_of(result, rows):
    options = PlanOptions.of(vars(result.settings))
    victim = victim_of(options)
    examples = examples_of(options, victim, options.samples or 1500)
    return victim.architecture, [example.ids for example in examples[:rows]]


@pytest.fixture(scope="module")
def curve(trained):
    return holdback.plan(
        trained.victim, data=trained.data, base=trained.base, curve=True, samples=12, fit_tokens=0, distil_tokens=0
    )


def test_the_curve_equals_a_plain_loop(curve, trained):
    architecture, rows = inputs_of(curve, 12)
    assert [score.layers for score in curve.scores] == [(0,), (0, 1), (0, 1, 2), (0, 1, 2, 3), (1,), (2,), (3,)]
    for score in curve.scores:
        drawn = [{index: architecture.fresh_layer(seed, index) for index in score.layers} for seed in range(3)]
        expected = [plain.mean_loss(plain.with_layers(trained.victim, architecture, each), rows) for each in drawn]
        assert (*score.by_seed, score.mean) == pytest.approx((*expected, np.mean(expected)), abs=1e-4)
        assert score.stderr > np.std(expected, ddof=1) / 3**0.5
    fresh = [plain.mean_loss(plain.wholly_fresh(trained.victim, architecture, seed), rows) for seed in range(3)]
    assert curve.full_score == pytest.approx(np.mean(fresh), abs=1e-4)
    assert curve.victim_loss == pytest.approx(plain.mean_loss(plain.load(trained.victim), rows), abs=1e-4)


def test_each_choice_follows_the_papers_rule(curve, trained):
    assert [choice.epsilon for choice in curve.choices] == pytest.approx(np.linspace(0.1, 1, 10))
    for choice in curve.choices:
        passing = [s.layers for s in curve.scores[:4] if s.mean >= (1 - choice.epsilon) * curve.full_score]
        assert choice.private_layers == next(iter(passing), None)
    network = plain.load(trained.victim)
    private = sum(p.numel() for index in curve.private_layers for p in network.model.layers[index].parameters())
    assert curve.private_share == pytest.approx(private / network.num_parameters())


def test_recovery_is_measured_from_each_copiers_own_start(curve, trained):
    architecture, rows = inputs_of(curve, 12)
    victim, base, skipping = plain.load(trained.victim), plain.load(trained.base), plain.load(trained.victim)
    del skipping.model.layers[: len(curve.private_layers)]
    borrowed = {index: base.model.layers[index] for index in curve.private_layers}
    models = {
        "skip": (skipping, plain.wholly_fresh(trained.victim, architecture, 0)),
        "align": (plain.with_layers(trained.victim, architecture, borrowed), base),
    }
    assert [copier.name for copier in curve.attacks] == list(models)
    for copier in curve.attacks:
        replica, start = (plain.row_divergences(victim, model, rows).sum() for model in models[copier.name])
        assert copier.recovery == pytest.approx(1 - replica / start, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral", "mamba"])
def test_rows_that_begin_alike_score_as_in_a_plain_loop(tiny_folder, family):
    opening = tuple(range(10, 22))
    rows = [opening, *(opening + row for row in tiny.random_rows(5)), opening[:5], (11, *opening[1:]), opening]
    model = open_model(str(tiny_folder(family)), LoadOptions(device="cpu"))
    whole = StitchedModel.whole(model.weights)
    other = whole.replacing([1], RandomInit(model.architecture, 0))
    scores = score_models([other], rows, model.parts, reference=whole)[other]
    network = plain.with_layers(tiny_folder(family), model.architecture, {1: model.architecture.fresh_layer(0, 1)})
    assert scores.loss == pytest.approx(plain.row_losses(network, rows), abs=1e-3)
    divergences = plain.row_divergences(plain.load(tiny_folder(family)), network, rows)
    assert scores.divergence == pytest.approx(divergences, abs=1e-3)


def test_the_relative_comes_from_the_card_or_is_said_to_be_untried(trained, tmp_path):
    def plan(**options):
        result = holdback.plan(folder, data=trained.data, samples=4, seeds=1, fit_tokens=0, distil_tokens=0, **options)
        return result.base, [line for line in result.not_tried if line.startswith("align")]

    folder = shutil.copytree(trained.victim, tmp_path / "victim")
    assert plan() == (None, ["align: no public base was named, by --base or by the model's files"])
    (folder / "README.md").write_text(f"---\r\nbase_model:\r\n- {trained.base}\r\n---\r\n", encoding="utf-8-sig")
    assert plan() == (str(trained.base), [])
    assert plan(no_base=True) == (None, ["align: turned off with --no-base"])
    (folder / "README.md").write_text("---\nbase_model: /no/such/model\n---\n")
    assert "could not be used" in plan()[1][0]


def test_a_relative_that_is_the_model_is_refused(trained):
    with pytest.raises(holdback.InputError, match="its own base"):
        holdback.plan(trained.victim, data=trained.data, base=trained.victim)


def test_an_untrained_model_gets_no_advice(tiny_folder):
    assert holdback.plan(tiny_folder(), samples=4, max_tokens=32, fit_tokens=0).decision == "uninformative"


def test_a_stopped_plan_goes_on_to_the_same_result(trained, tmp_path, monkeypatch):
    options = {"data": trained.data, "samples": 70, "seeds": 1, "fit_tokens": 500}
    calls, score = [], resilience.score_models

    def watched(*args, **kwargs):
        calls.append(args)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return score(*args, **kwargs)

    monkeypatch.setattr(resilience, "score_models", watched)
    stop_at = None
    expected, whole = holdback.plan(trained.victim, **options), len(calls)
    calls.clear()
    stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        holdback.plan(trained.victim, **options, out=tmp_path)

    assert holdback.plan(trained.victim, **options, out=tmp_path) == expected
    assert len(calls) == whole + 1
    assert not (tmp_path / "holdback-state").exists()


def test_a_close_score_stops_at_its_default_work_unless_more_rows_are_allowed(trained, monkeypatch, tmp_path):
    # A first layer that does nothing scores below all layers together, so that some ε makes the choice close.
    network = plain.load(trained.victim)
    idle = copy.deepcopy(network.model.layers[0]).requires_grad_(False)
    for weight in idle.parameters():
        weight.zero_()
    network.model.layers.insert(0, idle)
    network.config.num_hidden_layers += 1
    network.config.initializer_range = 0.07
    tiny.save(network, victim := tmp_path / "victim")

    monkeypatch.setattr(selection, "DEFAULT_WORK", 1)
    options = {"data": trained.data, "seeds": 1, "fit_tokens": 0}
    exact = holdback.plan(victim, samples=100, **options)
    options["epsilon"] = 1 - exact.scores[0].mean / exact.full_score
    monkeypatch.setattr(selection.Selector, "_hopeless", lambda *_: False)
    bounded, longer = (holdback.plan(victim, max_samples=most, **options) for most in (None, 100))
    assert (bounded.decision, bounded.rows_read, longer.rows_read) == ("too close", 32, 100)
    assert "--max-samples" in render_page([bounded])


def test_the_advice_is_shown_before_the_score_is_settled(command, trained, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(selection.Selector, "settle", interrupt)
    done = command(
        f"plan {trained.victim} --data {trained.data} --base {trained.base} --seeds 1 --need tuning --distil-tokens 0"
    )
    assert "Start with: holdback tune" in done.err
    assert "borrowing from the base recovers" in done.err


@pytest.mark.parametrize(("tolerance", "lowered"), [(0.05, True), (0, False)])
def test_native_bfloat16_scores_later_rows_only_if_it_left_the_first_unmoved(trained, monkeypatch, tolerance, lowered):
    options = {"data": trained.data, "samples": 48, "seeds": 1, "fit_tokens": 0, "device": "cpu"}
    monkeypatch.setattr(resilience, "has_native_bfloat16", lambda _: True)
    monkeypatch.setattr(resilience, "_HARMLESS_CHANGE", tolerance)
    own, exact = (holdback.plan(trained.victim, dtype=dtype, **options) for dtype in ("auto", "float32"))
    assert (own.scores[0].mean != exact.scores[0].mean) == lowered
    assert own.scores[0].mean == pytest.approx(exact.scores[0].mean, abs=tolerance)
    assert (own.choices, own.attacks) == (exact.choices, exact.attacks)


def test_json_is_alone_on_stdout_and_its_command_repeats_the_run(command, trained, tmp_path):
    first = command(f"plan {trained.victim} --data {trained.data} --samples 6 --seed 4 --fit-tokens 9 --json --out run")
    stored = json.loads(first.out)
    assert (first.code, stored["kind"], stored["format_version"], stored["rows_read"]) == (0, "plan", 2, 6)
    assert "Scoring" in first.err
    assert stored == json.loads((tmp_path / "run" / "result.json").read_text())

    again = command(stored["command"].removeprefix("holdback") + " --json --quiet")
    assert (json.loads(again.out), again.err) == (stored, "")


def test_another_result_in_the_folder_is_kept(trained, tmp_path):
    first, second = (
        holdback.plan(trained.victim, samples=2, seeds=1, fit_tokens=0, seed=n, out=tmp_path) for n in (0, 1)
    )
    assert first != second == holdback.load_result(tmp_path)
    assert holdback.load_result(tmp_path / "earlier" / "result-1.json") == first


def test_a_real_model_scores_as_in_a_plain_loop():
    name = "distilbert/distilgpt2"
    result = holdback.plan(
        name, samples=3, seeds=1, fit_tokens=0, max_tokens=32, epsilon=0.4, no_base=True, device="cpu"
    )
    architecture, rows = inputs_of(result, 3)
    network = plain.with_layers(name, architecture, {0: architecture.fresh_layer(0, 0)})
    assert result.scores[0].mean == pytest.approx(plain.mean_loss(network, rows), abs=1e-4)
    assert result.victim_loss == pytest.approx(plain.mean_loss(plain.load(name), rows), abs=1e-4)


@pytest.mark.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M")
def test_smollm2_needs_one_layer_and_its_base_gives_most_of_it_back(command, sample_data):
    text = sample_data / "text" / "wikitext-2" / "test.txt"
    flags = f"--data {text} --base HuggingFaceTB/SmolLM2-135M --samples 3 --seeds 1 --fit-tokens 512 --device cpu"
    flags += " --distil-tokens 0"
    done = command(f"plan HuggingFaceTB/SmolLM2-135M-Instruct {flags} --out run")
    result = holdback.load_result("run")

    assert (done.code, result.private_layers) == (0, (0,))
    assert (result.victim_loss, result.full_score) == pytest.approx((3.5, 11.2), abs=0.5)
    words = " ".join(done.out.split())
    assert words.index("Someone who borrows layer 0") < words.index("The resilience score layer 0")
    assert "not a proof" in words
    architecture, rows = inputs_of(result, 3)
    network = plain.with_layers(result.model.name, architecture, {0: architecture.fresh_layer(0, 0)})
    assert result.scores[0].mean == pytest.approx(plain.mean_loss(network, rows), abs=1e-4)
