"""`verify` from end to end, with its figures checked on the replicas that it saves."""

import json
import stat
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import holdback
from holdback.attacks.attack import ATTACKS
from holdback.decide.attack_results import Trial
from holdback.decide.engine import evaluation
from holdback.decide.engine.queries import read_texts, resolve
from holdback.decide.verify.options import VerifyOptions
from holdback.decide.verify.report import recovery
from holdback.model.alignment import Alignment
from tests.support import plain, tiny
from tests.support.opening import victim_of
from tests.support.refusals import assert_refused


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("verify") / "run"


@pytest.fixture(scope="module")
def result(verify, trained, folder):
    options = {"base": trained.base, "budget": 2500, "save_replicas": True}
    return verify(private=0, **options, out=folder, junit=folder.parent / "junit.xml")


def test_the_figures_are_those_of_the_saved_replicas(result, trained, folder):
    options = VerifyOptions.of(vars(result.settings))
    rows = read_texts(victim_of(options), options, resolve(options)).scoring
    victim, tokens = plain.load(trained.victim), sum(len(row) - 1 for row in rows)

    def divergence(path):
        return plain.row_divergences(victim, plain.load(path), rows).sum() / tokens

    assert result.victim_loss == pytest.approx(plain.mean_loss(victim, rows), abs=1e-4)
    assert [attack.name for attack in result.attacks] == [attack.name for attack in ATTACKS]
    baselines = {path.name: divergence(path) for path in (folder / "replicas/baseline").iterdir()}
    choosing = [baselines.pop(name) for name in list(baselines) if "choosing" in name]
    assert (sorted(baselines), len(choosing)) == (["relative-lora-seed-0", "relative-seed-0"], 1)
    untrained, base_loss = divergence(trained.base), plain.mean_loss(plain.load(trained.base), rows)
    for attack in result.attacks:
        own, loss = divergence(path := folder / attack.replicas[0]), plain.mean_loss(plain.load(path), rows)
        baseline = {"align": untrained, "adaptive": min(*choosing, *baselines.values())}.get(attack.name)
        baseline = baseline or min(baselines.values())
        assert attack.advantage == pytest.approx(1 - own / baseline, rel=1e-3, abs=1e-3), attack.name
        assert attack.loss == pytest.approx(loss, abs=1e-4)
        if attack.base:
            assert attack.recovery == pytest.approx(1 - own / untrained, abs=1e-3)
            assert attack.loss_recovery == pytest.approx(
                (base_loss - loss) / (base_loss - result.victim_loss), abs=1e-3
            )


def test_the_cost_to_copy_is_read_off_the_curve(result):
    assert result.verdict == "leaks"
    for attack in result.attacks:
        first = next(((p.query_tokens, p.flops) for p in attack.curve if p.recovery >= 0.9), (None, None))
        assert (attack.tokens_to_copy, attack.flops_to_copy, attack.query_tokens) == (
            *first,
            2500 * (attack.name != "align"),
        )
    flops = {attack.name: attack.curve[-1].flops for attack in result.attacks}
    assert 0 < flops["boundary"] <= flops["finetune"] > flops["frozen"]


def test_the_run_folder_is_for_its_owner_only(result, folder):
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not list((folder / "holdback-state").rglob("*.safetensors"))
    assert holdback.load_result(folder) == result


def test_junit_has_a_case_for_each_attack(result, folder):
    cases = {
        case.get("name"): [child.tag for child in case]
        for case in ElementTree.parse(folder.parent / "junit.xml").iter("testcase")
    }
    tags = {"leaks": "failure", "inconclusive": "error"}
    assert list(cases) == [requirement.name for requirement in result.assessment.requirements]
    assert set(cases) == {attack.name for attack in result.attacks}
    for attack in result.assessment.requirements:
        assert set(cases[attack.name]) & {*tags.values()} == {tags.get(attack.verdict)} - {None}


def test_a_hosted_deployment_has_no_boundary_and_may_give_text_alone(verify):
    result = verify(private=0, deployment="hosted", outputs="text", max_tokens=128)
    assert [attack.name for attack in result.attacks] == ["frozen", "finetune", "skip", "adaptive"]
    assert result.method.sampled_tokens == result.method.query_tokens
    assert "boundary: a hosted deployment gives out no hidden states" in result.not_tried
    assert result.verdict == "leaks"


def test_a_relative_that_cannot_be_opened_is_no_pass(verify, trained, tmp_path):
    for path in trained.victim.iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "README.md").write_text("---\nbase_model: /no/such/model\n---\n")
    result = verify(tmp_path, private=0, attacks="relative")
    assert (result.verdict, result.attacks[0].recovery) == ("inconclusive", None)


def test_an_unrelated_base_does_not_hide_the_one_that_the_files_name(verify, trained, tiny_folder, tmp_path):
    for path in trained.victim.iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "README.md").write_text(f"---\nbase_model: {trained.base}\n---\n")
    (found,) = verify(tmp_path, private=0, base=tiny_folder(), attacks="align", budget=300).attacks
    assert (found.verdict, found.base) == ("leaks", str(trained.base))


def test_a_learning_rate_that_wrecks_training_is_no_pass(verify):
    assert verify(private=0, attacks="frozen", learning_rate=1e3).verdict == "inconclusive"


def test_an_untrained_victim_is_no_pass(verify, tiny_folder):
    options = {"data": (), "budget": 600, "learning_rate": 0.01, "scoring_rows": 4, "max_tokens": 24}
    assert verify(tiny_folder(), private="0-1", attacks="boundary", **options, batch_tokens=None).verdict != "holds"


def test_the_papers_preset(verify):
    result = verify(private=0, preset="paper", budget=600, learning_rate=None, batch_tokens=None, scoring_rows=4)
    method, (attack,) = result.method, result.attacks
    assert (method.learning_rate, method.weight_decay, method.schedule) == (2e-5, 0.1, "cosine")
    assert (method.batch_rows, method.epochs, method.seeds, attack.name) == (128, 5, 3, "finetune")
    assert attack.verdict == "inconclusive"


def test_a_plan_names_the_layers_and_the_verdict_is_the_exit_code(command, trained, tiny_folder):
    plan = json.loads(
        command(f"plan {trained.victim} --data {trained.data} --samples 8 --fit-tokens 0 --json --out plan").out
    )
    flags = "--plan plan --attacks finetune --learning-rate 0.003 --scoring-rows 8"
    done = command(f"verify {trained.victim} {flags} --budget 4000 --batch-tokens 256 --json")
    assert (done.code, json.loads(done.out)["private_layers"]) == (1, plan["private_layers"])
    assert "Estimate: about" in done.err
    assert json.loads(done.out)["settings"]["data"] == [str(trained.data)]
    assert command(f"verify {trained.victim} {flags} --budget 100").code == 3
    assert_refused(command(f"verify {tiny_folder()} {flags} --quiet"), "made for other weights")


def test_benchmarks_score_the_victim_each_replica_and_the_baseline(verify, sample_data):
    options = {"benchmarks": "piqa,arc_easy", "benchmark_data": sample_data / "benchmarks", "benchmark_rows": 6}
    (attack,) = verify(private=0, attacks="frozen", seeds=2, budget=1000, **options).attacks
    assert {score.name for score in attack.benchmarks.scores} == {"piqa", "arc_easy"}
    assert attack.verdict != "holds"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "named once"),
        ("--private 0 --search", "named once"),
        ("--private 4", "layer"),
        ("--private 3-1", "3-1"),
        ("--plan nowhere", "There is no nowhere"),
        ("--private 0 --attacks magic", "no attack 'magic'"),
        ("--private 0 --attacks relative", "no start.*--base"),
        ("--private 0 --attacks boundary --deployment hosted", "needs hidden states"),
        ("--private 0 --outputs text", "always have the logits"),
        ("--private everything --attacks frozen", "some part to be published"),
        ("--private 0 --defence moat", "no defence 'moat'.*noise"),
        ("--private 0 --defence permuted --strength 1", "has a strength"),
        ("--private 0 --customer ann", "tells customers apart"),
        ("--private 0 --defence noise --deployment hosted --outputs text", "cannot be sampled"),
        ("--search --stop-at-leak", "adds nothing"),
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


@pytest.mark.parametrize(("slower", "verdict"), [(None, "holds"), ("still-rising", "inconclusive")])
def test_an_attack_holds_only_if_it_does_at_the_neighbouring_rates(verify, monkeypatch, slower, verdict):
    """The slower run is the furthest from the victim, and its verdict counts all the same."""
    outcomes = iter([None, None, slower, None])
    monkeypatch.setattr(
        "holdback.decide.engine.verdicts.judge", lambda *_: ("inconclusive" if (c := next(outcomes)) else "holds", c)
    )
    monkeypatch.setattr("holdback.decide.engine.surrogates.search_with_probes", lambda *_: 2e-3)
    monkeypatch.setattr("holdback.decide.engine.surrogates.rate_for_run", lambda rate, _: rate / 2)
    (found,) = verify(private=0, attacks="frozen", budget=600, learning_rate=None).attacks
    assert (found.verdict, found.learning_rate) == (verdict, pytest.approx(1e-3 / 3 if slower else 3e-3))
    assert found.baseline_learning_rate == pytest.approx(3e-3)


def test_a_plan_lends_its_base_and_a_leak_that_needs_no_query_trains_nothing(verify, trained, tmp_path, monkeypatch):
    holdback.plan(
        trained.victim, base=trained.base, data=trained.data, samples=8, distil_tokens=0, device="cpu", out=tmp_path
    )
    monkeypatch.setattr("holdback.training.trainer.Trainer._step", None)
    result = verify(plan=tmp_path, data=(), stop_at_leak=True, epsilon=0.05)
    assert (result.base, result.data[0].rows) == (str(trained.base), 600)
    assert [(attack.name, attack.verdict, attack.query_tokens) for attack in result.attacks] == [("align", "leaks", 0)]
    assert "finetune: the verdict was known without it" in result.not_tried


@pytest.mark.parametrize(("leaks_from", "budgets"), [(0, [250]), (900, [250, 1000]), (9999, [250, 1000, 4000])])
def test_stopping_at_a_leak_grows_the_budget_and_shares_the_error_rate(verify, monkeypatch, leaks_from, budgets):
    looks = []

    def trial(self, release, attacks, **_):
        looks.append((self.method.query_tokens, self.method.error_rate, [attack.name for attack in attacks]))
        return Trial(layers=(0,), verdict="leaks" if looks[-1][0] >= leaks_from else "holds", attacks=())

    monkeypatch.setattr("holdback.decide.verify.run._MIN_EARLY_BUDGET", 200)
    monkeypatch.setattr(evaluation.Evaluation, "trial", trial)
    verify(private=0, stop_at_leak=True)
    assert [budget for budget, _, _ in looks] == pytest.approx(budgets, abs=1)
    assert looks[0][2] == ["boundary", "frozen"]
    assert sum(rate for _, rate, _ in looks) <= 0.05 + 1e-12
    assert len(looks) < 3 or len(looks[2][2]) == 6


def test_each_base_is_tried_and_an_unrelated_one_harms_nothing(verify, trained, tiny_folder):
    options = {"private": 0, "attacks": "align,boundary-relative", "budget": 600}
    both, alone = verify(base=[tiny_folder(), trained.base], **options), verify(base=trained.base, **options)
    assert both.attacks == alone.attacks
    assert both.attacks[0].base == str(trained.base)
    (unrelated,) = verify(private=0, base=tiny_folder(), attacks="align").attacks
    assert "unrelated" in unrelated.notes[0]


@pytest.mark.parametrize("defence", ["permuted", "rotated"])
def test_a_change_of_basis_costs_nothing_and_protects_nothing(verify, trained, result, defence):
    found = verify(private=0, base=trained.base, defence=defence, attacks="align,boundary-relative", budget=2500)
    assert (found.verdict, found.defence, found.base_equality) == ("leaks", defence, None)
    assert found.defence_cost.divergence < 1e-6
    assert [a.recovery for a in found.attacks] == pytest.approx([a.recovery for a in result.attacks[:2]], abs=0.05)


def test_an_alignment_that_failed_is_no_pass(verify, trained, monkeypatch):
    def blind(published, reference, _readable):
        return Alignment("failed", (), None, "it was blinded", reference, published)

    monkeypatch.setattr("holdback.decide.engine.release.align", blind)
    (found,) = verify(private=0, base=trained.base, defence="permuted", attacks="align").attacks
    assert (found.verdict, found.check, found.recovery < 0) == ("inconclusive", "not-aligned", True)


def test_a_hardened_model_holds_when_hosted_and_a_customer_of_a_split_copies_it(verify, trained, tmp_path):
    network = plain.load(trained.base)
    network.model.layers[0].load_state_dict(plain.load(trained.victim).model.layers[0].state_dict())
    options = {"model": tiny.save(network, tmp_path / "model"), "private": 0, "base": trained.base, "budget": 2500}

    hosted = verify(**options, deployment="hosted", attacks="relative", save_replicas=True, out=tmp_path / "hosted")
    assert (hosted.verdict, hosted.base_equality.equal) == ("holds", True)
    # One of the baselines knows where the change lies, and so does just what the attack does.
    saved = (hosted.attacks[0].replicas[0], "replicas/baseline/relative-private-0-seed-0")
    assert len({(tmp_path / "hosted" / name / "model.safetensors").read_bytes() for name in saved}) == 1
    assert hosted.attacks[0].advantage <= 0
    assert verify(**options, deployment="hosted", stop_at_leak=True, out=tmp_path / "quick").attacks == ()

    split = verify(**options, stop_at_leak=True, out=tmp_path / "split")
    assert (split.verdict, [attack.name for attack in split.attacks]) == ("leaks", ["boundary-relative"])
    assert "A customer of a split can still copy it" in (tmp_path / "split/report.html").read_text()
    adaptive = verify(**{**options, "budget": 300}, stop_at_leak=True, attacks="frozen,adaptive")
    assert [attack.name for attack in adaptive.attacks] == ["adaptive"]


def test_the_page_never_rounds_up_to_a_copy_that_was_not_made(result):
    assert [recovery(replace(result.attacks[0], recovery=value)) for value in (0.8999, 0.9)] == ["89.9%", "90%"]
