"""`verify` from end to end, with its figures checked on the replicas that it saves."""

import json
import stat
from xml.etree import ElementTree

import pytest

import holdback
from holdback.evaluation.presets import resolve
from holdback.evaluation.queries import read_texts
from holdback.inputs import open_victim
from holdback.run.progress import SILENT
from holdback.settings.verify import COPIERS
from tests.support import plain
from tests.support.refusals import assert_refused


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("verify") / "run"


@pytest.fixture(scope="module")
def result(verify, trained, folder):
    options = {"base": trained.base, "learning_rate": None, "budget": 8000, "save_replicas": True}
    return verify(private=0, **options, out=folder, junit=folder.parent / "junit.xml")


def test_the_figures_are_those_of_the_saved_replicas(result, trained, folder):
    rows = read_texts(open_victim(result.settings, SILENT), result.settings, resolve(result.settings)).scoring
    victim, tokens = plain.load(trained.victim), sum(len(row) - 1 for row in rows)

    def divergence(path):
        return plain.row_divergences(victim, plain.load(path), rows).sum() / tokens

    assert result.victim_loss == pytest.approx(plain.mean_loss(victim, rows), abs=1e-4)
    assert tuple(copier.name for copier in result.copiers) == COPIERS
    for copier in result.copiers:
        start = "relative" if "relative" in copier.name else "fresh"
        own, baseline = (
            divergence(folder / copier.replicas[0]),
            divergence(folder / f"replicas/baseline/{start}-seed-0"),
        )
        assert copier.advantage == pytest.approx(1 - own / baseline, rel=1e-3, abs=1e-3), copier.name
        assert copier.loss == pytest.approx(plain.mean_loss(plain.load(folder / copier.replicas[0]), rows), abs=1e-4)
        if start == "relative":
            assert copier.recovery == pytest.approx(1 - own / divergence(trained.base), abs=1e-3)


def test_the_cost_to_copy_is_read_off_the_curve(result):
    assert result.verdict == "leaks"
    for copier in result.copiers:
        first = next(((p.query_tokens, p.flops) for p in copier.curve if p.recovery >= 0.9), (None, None))
        assert (copier.tokens_to_copy, copier.flops_to_copy, copier.query_tokens) == (*first, 8000)
    flops = {copier.name: copier.curve[-1].flops for copier in result.copiers}
    assert 0 < flops["boundary"] <= flops["finetune"] > flops["frozen"]


def test_the_run_folder_is_for_its_owner_only(result, folder):
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not list((folder / "holdback-state").rglob("*.safetensors"))
    assert holdback.load_result(folder) == result


def test_junit_has_a_case_for_each_copier(result, folder):
    cases = {
        case.get("name"): [child.tag for child in case]
        for case in ElementTree.parse(folder.parent / "junit.xml").iter("testcase")
    }
    tags = {"leaks": "failure", "inconclusive": "error"}
    for copier in result.copiers:
        assert set(cases[copier.name]) & {*tags.values()} == {tags.get(copier.verdict)} - {None}


def test_a_hosted_deployment_has_no_boundary_and_may_give_text_alone(verify):
    result = verify(private=0, deployment="hosted", outputs="text")
    assert [copier.name for copier in result.copiers] == ["frozen", "finetune", "skip"]
    assert result.method.sampled_tokens == result.method.query_tokens
    assert "boundary: a hosted deployment gives out no hidden states" in result.not_tried
    assert result.verdict == "leaks"


def test_a_relative_that_cannot_be_opened_is_no_pass(verify, trained, tmp_path):
    for path in trained.victim.iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "README.md").write_text("---\nbase_model: /no/such/model\n---\n")
    result = verify(tmp_path, private=0, copiers="relative")
    assert (result.verdict, result.copiers[0].recovery) == ("inconclusive", None)


def test_a_learning_rate_that_wrecks_training_is_no_pass(verify):
    assert verify(private=0, copiers="frozen", learning_rate=1e3).verdict == "inconclusive"


def test_an_untrained_victim_is_no_pass(verify, tiny_folder):
    options = {"data": (), "budget": 600, "learning_rate": 0.01, "scoring_rows": 4, "max_tokens": 24}
    assert verify(tiny_folder(), private="0-1", copiers="boundary", **options, batch_tokens=None).verdict != "holds"


def test_the_papers_preset(verify):
    result = verify(private=0, preset="paper", budget=600, learning_rate=None, batch_tokens=None, scoring_rows=4)
    method, (copier,) = result.method, result.copiers
    assert (method.learning_rate, method.weight_decay, method.schedule) == (2e-5, 0.1, "cosine")
    assert (method.batch_rows, method.epochs, method.seeds, copier.name) == (128, 5, 3, "finetune")
    assert copier.verdict == "inconclusive"


def test_a_plan_names_the_layers_and_the_verdict_is_the_exit_code(command, trained, tiny_folder):
    plan = json.loads(command(f"plan {trained.victim} --data {trained.data} --samples 8 --json --out plan").out)
    flags = f"--plan plan --data {trained.data} --copiers finetune --learning-rate 0.003 --scoring-rows 8"
    done = command(f"verify {trained.victim} {flags} --budget 4000 --batch-tokens 256 --json")
    assert (done.code, json.loads(done.out)["private_layers"]) == (1, plan["private_layers"])
    assert "Estimate: about" in done.err
    assert command(f"verify {trained.victim} {flags} --budget 100").code == 3
    assert_refused(command(f"verify {tiny_folder()} {flags} --quiet"), "made for other weights")


def test_benchmarks_score_the_victim_each_replica_and_the_baseline(verify, sample_data):
    options = {"benchmarks": "piqa,arc_easy", "benchmark_data": sample_data / "benchmarks", "benchmark_rows": 6}
    (copier,) = verify(private=0, copiers="frozen", seeds=2, budget=1000, **options).copiers
    assert {score.name for score in copier.benchmarks.scores} == {"piqa", "arc_easy"}
    assert copier.verdict != "holds"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "named once"),
        ("--private 0 --search", "named once"),
        ("--private 4", "layer"),
        ("--private 3-1", "3-1"),
        ("--plan nowhere", "There is no nowhere"),
        ("--private 0 --copiers magic", "no copier 'magic'"),
        ("--private 0 --copiers relative", "no start.*--base"),
        ("--private 0 --copiers boundary --deployment hosted", "needs hidden states"),
        ("--private 0 --outputs text", "always have the logits"),
        ("--private everything --copiers frozen", "some part to be published"),
        ("--private 0 --budget 0", "--budget is 0"),
        ("--private 0 --learning-rate nan", "above 0"),
        ("--private 0 --run-generated-code", "without --benchmarks"),
        ("--private 0 --data few.jsonl", "only 1 different rows"),
        ("--private 0 --junit few.jsonl", "overwritten"),
    ],
)
def test_bad_input(command, trained, tmp_path, flags, message):
    (tmp_path / "few.jsonl").write_text('"The same row again."\n' * 50)
    assert_refused(command(f"verify {trained.victim} --quiet {flags}"), message)


def test_a_copier_holds_only_after_the_neighbouring_rates_did_no_better(verify, monkeypatch):
    options = {"private": 0, "copiers": "finetune", "budget": 2000}
    monkeypatch.setattr("holdback.evaluation.appraisal.judge", lambda *_: ("holds", "so it seems"))
    monkeypatch.setattr("holdback.evaluation.replicas.search_rate", lambda *_: 1e-3)
    (found,) = verify(**options, learning_rate=None).copiers
    fixed = [verify(**options, learning_rate=rate).copiers[0].divergence for rate in (1e-3 / 3, 1e-3, 3e-3)]
    assert found.divergence == pytest.approx(min(fixed))
    assert found.divergence < fixed[1]
