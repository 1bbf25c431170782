"""What a plan advises for each need, and that its commands run."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest

import holdback
from holdback.decide.plan.advice import recommend
from holdback.decide.plan.decision import cheapest_leak
from holdback.decide.plan.report import report_plan
from holdback.reports import print_summary, render_page, report_of
from tests.plan.test_decision import plan
from tests.support import made_up, plain, tiny
from tests.support.stored import STORED


def by_need(result):
    return {each.need: each for each in result.recommendations}


def commands(result):
    return [line for each in result.recommendations for line in (each.command, *each.then)]


def names(advice):
    return [shlex.split(line)[1] for line in (advice.command, *advice.then)]


def with_card(model, folder, *bases):
    shutil.copytree(model, folder)
    (folder / "README.md").write_text("---\nbase_model:\n" + "".join(f"- {base}\n" for base in bases) + "---\n")
    return folder


@pytest.fixture(scope="module")
def fine_tune(trained):
    return plan(trained.victim, trained, base=trained.base, need="tuning")


def arguments(line):
    return line.removeprefix("holdback ")


def test_each_need_gets_its_deployment_its_cost_and_its_mark(fine_tune):
    assert [each.traced_by for each in fine_tune.recommendations] == [None, None, "weight-mark"], "its tokens are bytes"
    marked = recommend(replace(fine_tune, can_mark_answers=True))
    assert [(each.need, each.deployment, names(each), each.traced_by) for each in marked] == [
        ("answers", "api", ["mark", "customer", "guard", "check"], "text-mark"),
        ("tuning", "api", ["tune", "mark", "customer", "serve"], "text-mark"),
        ("premises", "whole", ["customer", "mark"], "weight-mark"),
    ]
    assert [each.cost.status for each in fine_tune.recommendations] == ["not-measured", "not-measured", "free"]
    assert not any("hosted" in line for line in commands(fine_tune))

    priced = recommend(replace(fine_tune, distillation=made_up.distillation({500: 0.3, 2000: 0.6, 8000: 0.8})))
    assert {(each.cost.tokens, each.cost.recovery, each.cost.dollars) for each in priced[:2]} == {(2000, 0.6, 0.002)}


def test_the_need_chooses_what_leads(fine_tune, trained, capsys):
    assert fine_tune.recommendation == by_need(fine_tune)["tuning"]
    assert plan(trained.victim, trained, samples=2).recommendation.need == "answers"
    order = ["train a LoRA", "A copy would cost", "holdback tune", "holdback guard", "--customer", "EX-Priv"]
    print_summary(fine_tune)
    for text in (render_page([fine_tune]), capsys.readouterr().out):
        assert sorted(order, key=text.index) == order
        assert all(line in text for line in commands(fine_tune))
        assert "victim" not in text.replace(fine_tune.model.name, "").replace("runs/victim-", "")


def test_the_commands_for_tuning_at_home_run(fine_tune, command):
    advice = fine_tune.recommendation
    tune, add, serve = map(arguments, (advice.command, *advice.then))
    for line in (f"{tune} --rows 16", f"{add} --tokens 400"):
        done = command(line)
        assert done.code == 0, done.err
    assert "globex" in command(f"{serve} --show-usage").out


def test_the_fallback_leads_to_a_split_that_publishes_only_the_base(fine_tune, command, tmp_path):
    assert fine_tune.recommendation.reason.endswith("A hardened split is then the way.")
    harden, second_plan = map(arguments, fine_tune.recommendation.fallback)
    assert command(f"{harden} --private 0-1 --train-tokens 1000 --learning-rate 1e-3 --scoring-rows 8").code == 0
    done = command(f"{second_plan} --samples 4 --seeds 1 --fit-tokens 0 --distil-tokens 0 --json")
    advice = json.loads(done.out)["recommendation"]
    split, add, serve = map(arguments, (advice["command"], *advice["then"]))
    assert (command(split).code, command(add).code) == (0, 0)

    written = holdback.load_result(tmp_path / shlex.split(split)[-1])
    assert (written.private_layers, written.base_equality.equal) == ((0, 1), True)
    assert "globex" in command(f"{serve} --show-usage").out


def test_the_commands_for_premises_make_a_copy_that_is_traced(fine_tune, trained, command, tmp_path, monkeypatch):
    monkeypatch.delenv("HOLDBACK_MARK_KEY", raising=False)
    advice = by_need(fine_tune)["premises"]
    assert [command(arguments(line)).code for line in (advice.command, *advice.then)] == [0, 0]
    copy = tmp_path / shlex.split(advice.then[0])[-1] / "model"
    assert holdback.match(trained.victim, copy, customer="initech", base=trained.base).marks[0].found

    report = report_of(holdback.check(copy, deployment="whole"))
    assert (report.command, "marked for initech" in report.details[-1]) == ("", True)
    moved = shutil.move(copy, tmp_path / "moved")
    assert [holdback.check(model, deployment="whole").is_marked for model in (moved, trained.victim)] == [True, False]


def test_an_inferred_base_never_goes_into_a_command(trained, tmp_path):
    """The adapter sits on the owner's own first stage, which hardening would publish."""
    stage = with_card(trained.victim, tmp_path / "stage1", trained.base)
    tiny.save_lora(stage, tmp_path / "adapter", layers_to_transform=[1, 2, 3])
    result = plan(tmp_path / "adapter", trained, need="tuning")
    assert not any("--base" in line for line in commands(result))
    assert (result.recommendation.deployment, result.recommendation.ground) == ("api", "base-unconfirmed")

    assert "which is not known to be public." in report_plan(result).details[-1]

    typed = plan(tmp_path / "adapter", trained, need="tuning", base=trained.base)
    assert all(f"--base {trained.base} " in line for line in typed.recommendation.then)
    assert cheapest_leak(typed, "split").base == str(trained.base)


def test_no_layers_are_handed_over_while_the_base_is_in_doubt(trained, tiny_folder, tmp_path):
    carded = with_card(trained.victim, tmp_path / "carded", trained.base)
    results = {
        "base-unknown": plan(trained.victim, trained),
        "base-unused": plan(carded, trained, no_base=True),
        "no-layers-chosen": plan(tiny_folder(), trained, no_base=True, samples=4),
    }
    for ground, result in results.items():
        advice = by_need(result)["tuning"]
        assert (advice.ground, names(advice)) == (ground, names(by_need(result)["answers"]))


def test_a_model_with_no_base_is_split_as_it_is_at_the_cheapest_copys_cost(trained, command, tmp_path):
    result = plan(trained.victim, trained, no_base=True, fit_tokens=500, need="tuning")
    advice = result.recommendation
    assert (advice.deployment, names(advice)) == ("split", ["verify", "split", "customer", "serve"])
    assert (advice.cost.status, advice.cost.tokens, advice.traceable) == ("measured", 500, True)
    verify, split = (line.removeprefix("holdback") for line in (advice.command, advice.then[0]))
    assert command(split).code == 2
    verified = command(f"{verify} --attacks frozen --budget 500 --scoring-rows 4 --learning-rate 1e-3")
    assert verified.code in (1, 3)
    assert (command(split).code, list(tmp_path.glob("holdback-runs/*/public"))) == (1, [])

    # A copy that leaves the private layers out needs no marked hidden state.
    skip = replace(result.attacks[0], recovery=0.8, verdict="leaks")
    advice = recommend(replace(result, attacks=(skip,)))[1]
    assert (advice.deployment, advice.ground) == ("api", "layers-leak")


def test_added_tokens_do_not_stop_tuning_at_home_and_another_basis_does(fine_tune, trained, tmp_path):
    network, tokenizer = plain.load(trained.victim), tiny.byte_tokenizer()
    tokenizer.add_tokens(["<one>", "<two>", "hides"])
    network.resize_token_embeddings(len(tokenizer))
    network.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    advice = plan(tmp_path, trained, base=trained.base, need="tuning").recommendation
    assert (advice.ground, advice.fallback) == ("tune-at-home", ())
    assert "cannot be hardened" in advice.reason

    disguised = replace(fine_tune.bases[0], obstacle="they are not in the same basis")
    advice = recommend(replace(fine_tune, bases=(disguised,)))[1]
    assert (advice.deployment, names(advice), "same basis" in advice.reason) == ("whole", ["customer", "mark"], True)


def test_a_stored_plan_no_longer_shows_its_advice_to_ship_hosted():
    result = holdback.load_result(STORED / "format-1" / "plan-decision")
    page = render_page([result])
    assert result.recommendation.deployment == "hosted"
    assert result.recommendation.command not in page
    assert "Run it again" in page
