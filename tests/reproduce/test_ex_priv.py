"""`reproduce ex-priv` on a tiny trained model, against the runs that it is made from."""

import shlex

import pytest

import holdback
from holdback.decide.engine.queries import resolve
from holdback.papers import ex_priv


@pytest.fixture(scope="module")
def options(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("ex-priv")
    return {"model": trained.victim, "data": trained.data, "budget": 1200, "device": "cpu", "out": out}


@pytest.fixture(autouse=True)
def no_benchmarks(monkeypatch):
    monkeypatch.setattr(ex_priv, "_SMALL_BENCHMARKS", {})


def test_pieces_run_alone_or_together_and_none_twice(options, command):
    def claims(result):
        return {claim.name.removeprefix("victim/"): claim for claim in result.claims}

    nothing = holdback.reproduce("ex-priv", **options, dry_run=True)
    assert {claim.agreement for claim in nothing.claims} == {"not tested"}
    assert len(nothing.not_tried) == 4
    assert command(nothing.not_tried[1].removeprefix("not run yet: holdback ") + " --dtype bfloat16 --stream").code == 0
    plan = options["out"] / "victim" / "plan" / "result.json"
    written = plan.stat().st_mtime_ns

    result = holdback.reproduce("ex-priv", **options)

    assert (result.not_tried, plan.stat().st_mtime_ns) == ((), written)
    sweep = holdback.load_result(options["out"] / "victim" / "finetune")
    first = sweep.sets[0].attacks[0]
    assert claims(result)["first-layer"].measured.startswith(f"advantage {first.advantage:.0%}")
    agreements = {"holds": "agrees", "leaks": "disagrees", "inconclusive": "not tested"}
    assert claims(result)["first-layer"].agreement == agreements[first.verdict]
    assert claims(result)["plan-arr"].agreement == "not tested"
    by_layer = next(figure for figure in result.figures if "figure 3" in figure.title)
    assert by_layer.series[0].y == tuple(100 * trial.attacks[0].advantage for trial in sweep.sets[:4])
    with pytest.raises(holdback.InputError, match="differs in --budget"):
        holdback.reproduce("ex-priv", **{**options, "budget": 5000})


def test_the_papers_scale_lists_its_exact_runs_and_their_cost(tmp_path):
    cost, *runs = holdback.reproduce("ex-priv", scale="paper", out=tmp_path).not_tried
    assert "4.3e+20 FLOPs" in cost
    assert [shlex.split(run)[5] for run in runs[::2]] == [
        "meta-llama/Llama-2-7b-chat-hf",
        "mistralai/Mistral-7B-v0.1",
        "tiiuae/falcon-7b",
    ]
    victim = ex_priv.VICTIMS["paper"][0]
    plan, sweep = ex_priv.pieces_of(victim, "paper", tmp_path, budget=None, benchmark_data=None, data=("a", "b"))
    preset = resolve(sweep.options)
    assert (plan.options.samples, preset.query_rows, preset.budget, preset.learning_rate) == (1500, 51_000, None, 2e-5)
