"""The price of a copy from answers: its rules on made-up students, and `check` and `plan` on real ones."""

import json
import random
from contextlib import closing
from dataclasses import replace

import pytest
from fastapi import FastAPI

import holdback
from holdback.core.option_groups import ServerOptions
from holdback.decide.assessment import AllowedTokens
from holdback.decide.check.limits import as_enforced, read_allowance
from holdback.decide.policy import ThreatModel, assess, assess_check
from holdback.dialects.transport import parse_address
from holdback.guarding.auth import AuthMiddleware
from holdback.guarding.keys import Keys
from holdback.guarding.usage import Usage
from holdback.reports import report_of
from tests.guard.servers import running
from tests.support.made_up import MODEL, audit, distillation, equality, quotas, verification
from tests.support.refusals import assert_refused
from tests.support.students import KEY, write_keys

API = ThreatModel(deployment="api", fingerprint=MODEL.fingerprint, base="named", allowance=quotas(2000))
SAFE = {500: 0.15, 2000: 0.3, 8000: 0.7}


def price(assessment):
    (requirement,) = [each for each in assessment.requirements if each.name == "distil"]
    return requirement


def judged(threat, *students):
    return price(assess(threat, [audit("holds")], distillations=students))


@pytest.mark.parametrize("deployment", ["api", "hosted", "split"])
@pytest.mark.parametrize(
    ("allowance", "verdict"),
    [
        (quotas(2000), "holds"),
        (quotas(3000), "inconclusive"),
        (quotas(4100), "leaks"),
        (quotas(10**9), "leaks"),
        (AllowedTokens(tokens=None, ground="no-keys"), "leaks"),
        (None, "leaks"),
    ],
)
def test_every_deployment_with_answers_is_judged_at_what_its_keys_allow(deployment, allowance, verdict):
    """Half is reached at 4,000 tokens."""
    threat = replace(API, deployment=deployment, private_layers=(0,), allowance=allowance)
    runs = [audit("holds"), verification(query_tokens=10**9)]
    logprobs = 5 if deployment == "api" else 64
    assert assess(threat, runs, [equality()], [distillation(SAFE, top_logprobs=logprobs)]).verdict == verdict
    assert assess(replace(threat, beyond_answers=True), runs, [equality()]).verdict == "holds"


def test_no_limit_leaks_whatever_a_student_did():
    unlimited = replace(API, allowance=AllowedTokens(tokens=None, ground="no-quota", key="acme"))
    for students in ([], [distillation({2000: 0.01}, check="did-not-learn")], [distillation({10**6: 0.2})]):
        requirement = judged(unlimited, *students)
        assert (requirement.verdict, requirement.recovery, "acme" in requirement.reason) == ("leaks", None, True)


@pytest.mark.parametrize(
    ("changes", "threat", "check"),
    [
        ({"quick": True}, {}, "quick-run"),
        ({"check": "did-not-learn"}, {}, "did-not-learn"),
        ({"check": "generic-prompts"}, {}, "generic-prompts"),
        ({"revision": 0}, {}, "outdated-attack"),
        ({"student_is_public": False}, {}, "unconfirmed-base"),
        ({"student_is_base": False}, {}, "weaker-student"),
        ({"student_is_base": False}, {"base": "unasked"}, "weaker-student"),
        ({"student_is_base": False}, {"base": "unknown"}, "unknown-base"),
        ({"top_logprobs": 0}, {}, "fewer-logprobs"),
        ({"searched": False}, {}, "fixed-learning-rate"),
        ({"greedy": {2000: 0.48}}, {}, "near-the-price"),
        ({"greedy": {1100: 0.4}}, {}, "few-greedy-answers"),
        ({}, {"allowance": quotas(2001)}, "short-of-budget"),
        ({}, {"allowance": AllowedTokens(tokens=2000, ground="unconfirmed")}, "unconfirmed-keys"),
        ({}, {"allowance": replace(quotas(2000), has_adapters=True)}, "untested-adapter"),
    ],
)
def test_a_student_without_a_fair_chance_can_show_a_leak_and_no_holds(changes, threat, check):
    failed = {500: 0.15, 2000: 0.3}
    assert judged(API, distillation(failed)).verdict == "holds"
    requirement = judged(replace(API, **threat), distillation(failed, **changes))
    assert (requirement.verdict, requirement.check) == ("inconclusive", check)
    assert judged(replace(API, **threat), distillation({2000: 0.6}, **changes)).verdict == "leaks"


def test_a_copy_counts_from_greedy_answers_and_not_from_log_probabilities_that_are_withheld():
    assert judged(API, distillation(SAFE, greedy={2000: 0.6})).verdict == "leaks"
    assert judged(API, distillation(SAFE), distillation({500: 0.6}, quick=True)).verdict == "leaks"
    assert judged(API, distillation(SAFE), distillation({500: 0.6}, top_logprobs=64)).verdict == "holds"


def test_a_student_that_paid_for_each_prompt_earns_no_holds():
    def half_on_prompts(recoveries):
        student = distillation(recoveries)
        return replace(student, curve=tuple(replace(each, prompt_tokens=each.tokens // 2) for each in student.curve))

    assert judged(API, half_on_prompts({2000: 0.3})).check == "paid-prompts"
    assert judged(API, half_on_prompts({2000: 0.3, 4000: 0.6})).check == "near-the-price"
    assert judged(API, half_on_prompts({2000: 0.3, 4000: 0.4})).verdict == "holds"


def test_a_student_that_may_be_a_copy_outweighs_one_that_is_none():
    weak, near = distillation({2000: 0.3}), distillation({2000: 0.48})
    assert [judged(API, *both).check for both in ((weak, near), (near, weak))] == ["near-the-price"] * 2
    assert judged(API, weak, distillation({8000: 0.48})).verdict == "holds"


def test_more_tokens_never_give_a_better_verdict():
    for seed in range(200):
        chooser = random.Random(seed)
        student = distillation(dict(zip((500, 2000, 8000), sorted(chooser.random() for _ in range(3)), strict=True)))
        allowances = sorted(chooser.randrange(1, 12_000) for _ in range(5))
        verdicts = [judged(replace(API, allowance=quotas(tokens)), student).verdict for tokens in allowances]
        assert verdicts == sorted(verdicts, key=["holds", "inconclusive", "leaks"].index)


def test_the_attacks_on_layers_need_the_tokens_that_the_keys_allow():
    threat = replace(API, deployment="split", private_layers=(0,))
    students = [distillation(SAFE, top_logprobs=64)]
    assert assess(threat, [verification(query_tokens=2000)], (), students).verdict == "holds"
    assert assess(threat, [verification(query_tokens=1000)], (), students).verdict == "inconclusive"


def test_what_the_keys_allow_together(tmp_path):
    path = tmp_path / "keys.toml"
    tables = [
        '[a]\nkey = "aaaaaaaaaaaaaaaa"\nquota = 100\nmonthly_quota = 10',
        '[b]\nkey = "bbbbbbbbbbbbbbbb"\nquota = 20',
        "[gone]\nrevoked = 2026-01-01\nquota = 5000",
    ]
    path.write_text("\n".join(tables))
    assert read_allowance(str(path), None).tokens == 5120

    usage = Usage(tmp_path / "keys.toml.usage")
    for customer in Keys(path).records[1:]:
        usage.charge(replace(customer, quota=None, revoked=None), 300)
    usage.close()
    assert read_allowance(str(path), None).tokens == 100 + 300 + 300

    path.write_text(tables[0])
    assert read_allowance(str(path), None).tokens == 100 + 300 + 300

    path.write_text("\n".join([*tables, '[monthly]\nkey = "cccccccccccccccc"\nmonthly_quota = 1']))
    assert read_allowance(str(path), None) == AllowedTokens(tokens=None, ground="no-quota", key="monthly")
    assert read_allowance(None, None).tokens is None


@pytest.mark.parametrize(
    ("servers_quota", "key", "ground"),
    [(100, KEY, "quotas"), (10**6, KEY, "unconfirmed"), (100, "a stranger", "unconfirmed"), (None, KEY, "open-server")],
)
def test_keys_count_only_if_the_server_keeps_to_that_file(tmp_path, servers_quota, key, ground):
    (tmp_path / "server").mkdir()
    keys = None if servers_quota is None else Keys(write_keys(tmp_path / "server", servers_quota))
    with closing(Usage(None)) as usage, running(AuthMiddleware(FastAPI(), keys, usage, 1000)) as url:
        address = replace(parse_address(url, authorized=False), key=key)
        assert as_enforced(quotas(100), str(write_keys(tmp_path, 100)), address, ServerOptions()).ground == ground


@pytest.mark.parametrize(("servers_file", "tokens"), [("keys.toml.usage", 100 + 4000), ("elsewhere", 100 + 5000)])
def test_a_usage_file_that_the_server_does_not_write_clears_no_revoked_key(tmp_path, servers_file, tokens):
    path = write_keys(tmp_path, 100)
    path.write_text(path.read_text() + "[gone]\nrevoked = 2026-01-01\nquota = 5000\n")
    Usage(tmp_path / "keys.toml.usage").close()
    keys = Keys(path)
    with closing(Usage(tmp_path / servers_file)) as usage, running(AuthMiddleware(FastAPI(), keys, usage, 1000)) as url:
        usage.charge(keys.records[0], 10)
        usage.charge(keys.records[1], 4000)
        address = replace(parse_address(url, authorized=False), key=KEY)
        assert as_enforced(read_allowance(str(path), None), str(path), address, ServerOptions()).tokens == tokens


def test_a_server_that_knows_no_keys_confirms_none(tmp_path):
    with running(FastAPI()) as url:
        address = replace(parse_address(url, authorized=False), key=KEY)
        allowance = as_enforced(quotas(100), str(write_keys(tmp_path, 100)), address, ServerOptions())
    assert allowance.ground == "unconfirmed"


@pytest.fixture
def check_api(trained, tmp_path, monkeypatch):
    """The students are real. The server passes its audit and keeps to the keys."""
    model = holdback.check(trained.victim, deployment="whole").model
    monkeypatch.setattr("holdback.decide.check.run.audit_server", lambda *_: replace(audit("holds"), model=model))
    monkeypatch.setattr("holdback.decide.check.run.as_enforced", lambda allowance, *_: allowance)

    def run(quota, **flags):
        flags = {"base": trained.base, "data": trained.data, "out": tmp_path / "run", **flags}
        keys = None if quota is None else write_keys(tmp_path, quota)
        return holdback.check(trained.victim, deployment="api", url="http://127.0.0.1:1", keys=keys, **flags)

    return run


@pytest.fixture(scope="module")
def planned(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("planned")
    flags = {"base": trained.base, "data": trained.data, "samples": 4, "seeds": 1, "fit_tokens": 0}
    return out, holdback.plan(trained.victim, **flags, price=2500.0, out=out)


def test_a_plan_gives_the_curve_and_the_cost_in_money(planned):
    _, plan = planned
    tokens = plan.distillation.tokens_to_50
    assert [point.tokens for point in plan.distillation.curve][:1] == [500]
    assert plan.price.cost_to_50 == pytest.approx(tokens / 400)
    assert (plan.recommendation.cost.status, plan.recommendation.cost.recovery >= 0.5) == ("measured", True)
    assert {each.verdict for each in plan.deployments} == {"leaks"}
    assert f"{tokens:,} tokens, or ${tokens / 400:.2f}" in " ".join(report_of(plan).details)


def test_a_plan_that_would_take_too_long_says_so_and_prints_the_command(trained, command, monkeypatch):
    monkeypatch.setattr("holdback.decide.pricing.DistilForecast.seconds", lambda *_: 3600)
    line = f"plan {trained.victim} --base {trained.base} --data {trained.data} --samples 2 --seeds 1 --fit-tokens 0"
    plan = json.loads(command(f"{line} --json").out)
    assert (plan["distillation"], "60 minutes" in plan["price"]["not_measured"]) == (None, True)
    assert plan["recommendation"]["cost"]["status"] == "not-measured"
    assert "--distil-tokens 32000" in plan["price"]["command"]


def test_a_check_takes_the_price_from_a_plan(planned, check_api, monkeypatch):
    out, plan = planned
    monkeypatch.setattr("holdback.decide.pricing.distil", None)
    result = check_api(10**6, plan=out, base=None, data=None)
    assert (result.verdict, result.distillation) == ("leaks", None)
    assert price(result.assessment).recovery == plan.recommendation.cost.recovery


def test_a_plans_failed_student_stands_only_for_the_plans_base_and_data(planned, check_api, trained, monkeypatch):
    _, plan = planned
    failed = distillation({2000: 0.3}, student_is_base=False)
    settings = type(plan.settings)(**vars(plan.settings) | {"base": (), "no_base": True})
    plan = replace(plan, distillation=failed, settings=settings, base_status="none", base_equality=None)
    monkeypatch.setattr("holdback.decide.check.run.read_plan", lambda _: plan)
    monkeypatch.setattr("holdback.decide.pricing.distil", lambda *_, **__: distillation({2000: 0.6}, quick=True))
    assert check_api(2000, plan="plan", base=None).verdict == "holds"
    assert check_api(2000, plan="plan", base=trained.base).verdict == "leaks"
    assert check_api(2000, plan="plan", base=None, student=trained.base).verdict == "leaks"


def test_an_api_holds_only_while_its_keys_allow_less_than_a_copy(check_api, tmp_path, monkeypatch):
    monkeypatch.setattr("holdback.decide.distillation.search._MOST_PASSES", 2)
    unlimited, generous, tight = check_api(None), check_api(10**6), check_api(40)

    assert (unlimited.verdict, generous.verdict, tight.verdict) == ("leaks", "leaks", "holds")
    assert (generous.distillation.quick, tight.distillation.quick) == (True, False)
    assert any(point.prompt_tokens and point.answer_tokens >= 40 for point in tight.distillation.curve)
    assert holdback.load_result(tmp_path / "run") == tight
    assert assess_check(tight) == tight.assessment
    report = report_of(generous)
    assert f"{price(generous.assessment).query_tokens:,} tokens of answers gave a copy" in report.headline
    assert "1,000,000 tokens" in report.headline
    assert "--text" in report.command


def test_the_short_student_gets_more_tokens_before_any_search_begins(check_api, monkeypatch):
    def copies_late(_victim, _student, _examples, settings, *_, **__):
        recoveries = {2000: 0.3, 8000: 0.7} if settings.tokens >= 8000 else {2000: 0.3}
        asked.append((settings.tokens, settings.quick))
        return distillation(recoveries, quick=settings.quick)

    asked = []
    monkeypatch.setattr("holdback.decide.pricing.distil", copies_late)
    assert (check_api(10**6).verdict, asked) == ("leaks", [(2000, True), (8000, True)])

    stopped = check_api(10**6, budget=2000)
    assert (price(stopped.assessment).check, asked[-1]) == ("short-of-budget", (2000, False))
    assert "--budget 1000001" in report_of(stopped).command


def test_without_a_student_nothing_holds_and_the_page_says_what_to_give(check_api):
    result = check_api(40, base=None, no_base=True)
    assert (result.verdict, price(result.assessment).check) == ("inconclusive", "missing-student")
    assert "--student" in report_of(result).details[0]


def test_any_public_model_can_be_the_student(check_api, trained):
    result = check_api(10**6, base=None, no_base=True, student=trained.base)
    assert (result.verdict, result.distillation.student_is_base) == ("leaks", False)


def test_verify_says_where_the_full_curve_is(command):
    assert_refused(command("verify ./absent --private 0 --attacks distil"), "--distil-tokens")


def test_a_bad_file_of_keys_is_refused_before_any_work(command):
    assert_refused(command("check ./absent --deployment hosted --keys absent.toml"), "no file of keys")
    assert_refused(command("check ./absent --deployment hosted --usage counts"), "Add --keys")
