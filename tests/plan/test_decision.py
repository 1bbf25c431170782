"""What a plan concludes, and the measurements that it rests on."""

import math
import shutil
from dataclasses import replace

import pytest
import torch

import holdback
from holdback.attacks.attack import ATTACKS, Attack
from holdback.decide.plan import boundary_fit
from holdback.decide.plan.cheap_attacks import AttackScorer
from holdback.decide.plan.report import report_plan
from holdback.reports import render_page
from tests.plan.test_align import tuned
from tests.plan.test_plan import inputs_of
from tests.support import plain, taught, tiny


def plan(model, trained, **options):
    quick = {"samples": 12, "seeds": 1, "fit_tokens": 0, "distil_tokens": 0}
    return holdback.plan(model, **{"data": trained.data, **quick, **options})


def verdicts(result):
    return {each.name: each.verdict for each in result.deployments}


@pytest.fixture(scope="module")
def fine_tune(trained):
    return plan(trained.victim, trained, base=trained.base, fit_tokens=4000)


@pytest.fixture(scope="module")
def hardened(trained, tmp_path_factory):
    victim = plain.load(trained.victim)
    network = plain.load(trained.base)
    for index in (0, 1):
        network.model.layers[index] = victim.model.layers[index]
    return tiny.save(network, tmp_path_factory.mktemp("hardened"))


def test_the_curve_and_both_measures_equal_a_plain_loop(fine_tune, trained):
    architecture, rows = inputs_of(fine_tune, 12)
    victim, base = plain.load(trained.victim), plain.load(trained.base)
    assert [each.layers for each in fine_tune.base_curve] == [(0,), (0, 1), (0, 1, 2), (0, 1, 2, 3)]
    for point in fine_tune.base_curve:
        copy = plain.with_layers(trained.victim, architecture, {i: base.model.layers[i] for i in point.layers})
        left, start = (plain.row_divergences(victim, each, rows).sum() for each in (copy, base))
        own, from_base, best = (plain.mean_loss(each, rows) for each in (copy, base, victim))
        assert point.recovery == pytest.approx(1 - left / start, abs=1e-4)
        assert point.loss_recovery == pytest.approx((from_base - own) / (from_base - best), abs=1e-4)


def test_a_fine_tune_leaks_as_it_is(fine_tune):
    assert verdicts(fine_tune) == {"whole": "leaks", "split": "leaks", "hosted": "leaks", "api": "inconclusive"}
    assert [each.measured for each in fine_tune.deployments] == [False, True, True, False]


def test_attacks_that_stand_side_by_side_are_scored_on_the_same_unseen_rows(trained, monkeypatch):
    """Only borrowing is vague, and the fit trains on all but the first 32 rows."""
    monkeypatch.setattr(AttackScorer, "_is_vague", lambda _, attack: attack.name == "align")
    result = plan(trained.victim, trained, base=trained.base, samples=None, fit_tokens=10**6)
    attacks = [*result.attacks, result.boundary_fit]
    assert [each.rows for each in attacks] == [32, 32, 32]
    original = plain.mean_loss(plain.load(trained.victim), inputs_of(result, 32)[1])
    assert [each.victim_loss for each in attacks] == pytest.approx([original] * 3, abs=1e-4)
    page = render_page([result])
    assert "the copies were tested on 32 rows" in page
    assert " drawn," not in page


def test_each_copy_is_shown_beside_the_original_on_its_own_rows(fine_tune):
    """As in a stored plan, whose attacks had different rows."""
    fit = replace(fine_tune.boundary_fit, rows=32, loss=math.log(129), victim_loss=math.log(125))
    table = report_plan(replace(fine_tune, boundary_fit=fit)).summary_tables[-1]
    cells = dict(zip(table.header, table.rows[-1], strict=True))
    assert (cells["Perplexity"], cells["Original"]) == ("129.0", "125.0")


def test_the_fit_beats_borrowing_and_is_the_same_when_streamed(fine_tune, trained):
    fit, borrowed = fine_tune.boundary_fit, fine_tune.attacks[-1]
    assert (fit.name, fit.query_tokens, fit.needs_boundary) == ("boundary-relative", 4000, True)
    assert 1 - fit.recovery < (1 - borrowed.recovery) / 2
    streamed = plan(trained.victim, trained, base=trained.base, fit_tokens=4000, stream=True)
    assert streamed.boundary_fit.recovery == pytest.approx(fit.recovery, abs=1e-5)


def test_a_prefix_too_large_to_train_has_its_last_layer_fitted(hardened, trained, monkeypatch):
    monkeypatch.setattr(boundary_fit, "MAX_TRAINED_PARAMETERS", 1)
    fit = plan(hardened, trained, base=trained.base, fit_tokens=4000, stream=True).boundary_fit
    assert (fit.layers, fit.trained_layers) == ((0, 1), (1,))
    assert fit.recovery > 0.5


def test_a_hardened_model_is_recognised_and_still_does_not_hold(hardened, trained, command):
    result = plan(hardened, trained, base=trained.base, fit_tokens=8000)
    assert (result.hardened_layers, result.deployed_layers) == ((0, 1), (0, 1))
    assert [each.recovery for each in (*result.attacks, *result.base_curve[1:])] == pytest.approx([0] * 4, abs=1e-6)
    assert verdicts(result) == {"whole": "leaks", "split": "leaks", "hosted": "inconclusive", "api": "inconclusive"}
    assert "hidden states" in result.deployments[1].who
    tuning = result.recommendations[1]
    assert (tuning.ground, tuning.cost.status, tuning.cost.tokens) == ("hardened", "measured", 8000)
    assert "--private 0-1" in tuning.command
    assert command(tuning.command.removeprefix("holdback") + " --quiet").code == 0


def test_one_changed_value_and_it_is_not_hardened(hardened, trained, tmp_path):
    network = plain.load(hardened)
    with torch.no_grad():
        network.lm_head.weight[5, 5] += 1e-3
    result = plan(tiny.save(network, tmp_path), trained, base=trained.base)
    assert result.hardened_layers is None
    assert result.recommendations[1].fallback[0].startswith("holdback harden ")


def test_a_missing_base_comes_first(trained, tmp_path, command):
    done = command(f"plan {trained.victim} --data {trained.data} --samples 4 --fit-tokens 0 --quiet --out run")
    assert done.out.startswith("No public base is known")
    assert "<h1>No public base is known" in (tmp_path / "run" / "report.html").read_text()

    stated = plan(trained.victim, trained, no_base=True, fit_tokens=2000)
    assert (stated.base_status, stated.base_curve, stated.boundary_fit.name) == ("none", (), "boundary")
    assert "No public base is known" not in render_page([stated])
    for result in (stated, holdback.load_result(tmp_path / "run")):
        assert "holds" not in verdicts(result).values()


def test_a_base_that_the_files_name_is_not_wished_away(trained, tmp_path):
    folder = shutil.copytree(trained.victim, tmp_path / "victim")
    (folder / "README.md").write_text(f"---\nbase_model: {trained.base}\n---\n")
    result = plan(folder, trained, no_base=True)
    assert result.base_status == "named"
    assert "has a base that was not used" in report_plan(result).headline


def test_every_base_of_a_merge_is_tried(fine_tune, trained, tiny_folder):
    result = plan(trained.victim, trained, base=[trained.base, tiny_folder()])
    assert [each.alignment for each in result.bases] == ["same", "unrelated"]
    reordered = plan(trained.victim, trained, base=[tiny_folder(), trained.base])
    for each in (result, reordered):
        assert [attack.base for attack in each.attacks[1:]] == [str(trained.base), str(tiny_folder())]
        assert [point.recovery for point in each.base_curve[:2]] == pytest.approx(
            [point.recovery for point in fine_tune.base_curve[:2]], abs=1e-5
        )
        assert f"--base {trained.base} " in each.recommendations[1].fallback[0]


def test_an_adapter_gives_the_numbers_of_its_merged_model(trained, tmp_path):
    adapter = tiny.save_lora(trained.base, tmp_path / "adapter")
    adapter = taught.teach(adapter.train(False), taught.sentences(80, 1, ["takes", "finds", "moves"]), 1e-2)
    adapter.save_pretrained(tmp_path / "adapter")
    merged = tiny.save(adapter.merge_and_unload(), tmp_path / "merged")

    def numbers(result):
        attacks = [(each.recovery, each.loss) for each in result.attacks]
        return [result.victim_loss, *(each.mean for each in result.scores), *(n for pair in attacks for n in pair)]

    own = plan(tmp_path / "adapter", trained, fit_tokens=1000)
    assert (own.base, len(own.all_attacks)) == (str(trained.base), 7)
    assert numbers(own) == pytest.approx(numbers(plan(merged, trained, base=trained.base, fit_tokens=1000)), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt2", "bfloat16"), ("nemotron_h", "auto"), ("gemma4_shared_keys", "auto")]
)
def test_unusual_models_get_a_curve_and_a_fit(tiny_folder, tmp_path, family, dtype):
    victim = tiny.save(tuned(plain.load(tiny_folder(family)), 0.01), tmp_path)
    result = holdback.plan(
        victim, base=tiny_folder(family), samples=2, seeds=1, max_tokens=16, fit_tokens=64, distil_tokens=0, dtype=dtype
    )
    assert (len(result.base_curve), result.boundary_fit.query_tokens, result.bases[0].alignment) == (4, 64, "same")


def test_a_new_attack_with_no_stage_is_run(trained, monkeypatch):
    class Guess(Attack):
        name = "guess"

    monkeypatch.setitem(ATTACKS._classes, "guess", Guess)
    result = plan(trained.victim, trained)
    assert result.attacks[-1].loss == pytest.approx(result.scores[0].mean, abs=1e-4)
    assert "runs the attack guess" in render_page([result])
