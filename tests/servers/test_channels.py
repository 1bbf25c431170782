"""Each channel alone, on a server that opens nothing else, against the server's own logits."""

import itertools

import numpy as np
import pytest

import holdback
from holdback.auditing.server import examination
from holdback.auditing.server.channels import read_tokens
from tests.support.llama_server import guarded
from tests.support.standins.engine import Engine
from tests.support.standins.hosting import hosted, refusal
from tests.support.standins.servers import Compatible
from tests.support.surveys import findings, open_channels, said, surveyed, verdict_there

SHOWN = {"bias": "applied", "values": "processed"}
FORCED = {"own_value": True}
OPENINGS = {
    "whole list": ({"cap": 10**6}, "top_k", 1 / 600, 1e-9),
    "chosen ids": ({"chosen_limit": 64}, "logprob_token_ids", 1 / 64, 1e-9),
    "top-5 with bias": (SHOWN, "top_k_bias", 0.25, 1e-9),
    "top-5 with two biases": ({**SHOWN, "bias_count": 2}, "top_k_bias", 1, 1e-9),
    "top-1 with bias": ({**SHOWN, "cap": 1}, "top_1_bias", 1, 1e-9),
    "own value with bias": ({**SHOWN, "cap": 0, **FORCED}, "top_1_bias", 1, 1e-9),
    "forced by bias": ({"bias": "applied", **FORCED}, "forced_by_bias", 1, 1e-9),
    "forced by ids": ({"constraints": ["allowed_token_ids"], **FORCED}, "allowed_token_ids", 1, 1e-9),
    "narrowed by ids": ({"constraints": ["allowed_token_ids"], "values": "processed"}, "allowed_token_ids", 0.25, 1e-9),
    "a pair of ids": (
        {"constraints": ["allowed_token_ids"], "values": "processed", "cap": 1, **FORCED},
        "allowed_token_ids",
        1,
        1e-6,
    ),
    "forced by a pattern": ({"constraints": ["regex"], **FORCED}, "grammar", 1, 1e-9),
    "forced by a schema": ({"constraints": ["response_format"], **FORCED}, "response_format", 1, 1e-9),
    "echo": ({"echo": True, **FORCED}, "prompt_logprobs", 1, 1e-9),
    "bias alone": ({"bias": "applied"}, "bias_only", 10, 0.02),
}


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_channel_gives_the_true_logits_at_its_stated_cost(opening):
    settings, name, per_logit, tolerance = OPENINGS[opening]
    standin = Compatible(gives_ids=True, **settings)
    with hosted(standin) as url, surveyed(url) as survey:
        channel, server = survey.routes[0].channels[name], survey.server
        extractor = channel.extractor
        tokens = list(itertools.islice(extractor.columns(), max(24, extractor.batch)))
        before = len(standin.got)
        values = read_tokens(extractor, 7, tokens)
    assert channel.requests_per_logit == pytest.approx(per_logit)
    assert (len(standin.got) - before) / len(tokens) == pytest.approx(per_logit, rel=0.2)
    prompt = standin.engine.encode(server.prompt(7) + ('"' if name == "response_format" else ""))
    if name == "prompt_logprobs":
        prompt = standin.bodies[-1]["prompt"][:-1]
    truth = standin.engine.logits(prompt)
    ids = [token if token >= 0 else standin.engine.names.index(server.vocabulary.name(token)) for token in tokens]
    assert np.ptp([values[token] for token in tokens] - truth[ids]) <= tolerance


@pytest.mark.parametrize("legacy_shape", [True, False])
@pytest.mark.parametrize("opening", ["whole list", "top-5 with bias"])
def test_the_width_is_found_from_replies_without_ids(audit, opening, legacy_shape):
    result = audit(Compatible(Engine(width=20), legacy_shape=legacy_shape, **OPENINGS[opening][0]))
    assert (result.verdict, result.hidden_size, result.norm) == ("leaks", 20, "rms")
    assert result.server_findings.measurement.channel == OPENINGS[opening][1]


@pytest.mark.parametrize("opening", ["top-1 with bias", "forced by bias", "bias alone"])
def test_the_width_is_found_one_logit_at_a_time(audit, opening, monkeypatch):
    monkeypatch.setattr(examination, "_FIRST_SIZE", examination.size_for(4))
    result = audit(Compatible(Engine(width=4), **OPENINGS[opening][0]))
    assert (result.verdict, result.hidden_size) == ("leaks", 4)
    assert result.server_findings.measurement.channel == OPENINGS[opening][1]


def test_a_server_that_opens_nothing_holds_on_every_route(audit):
    result = audit(Compatible(), route=())
    assert (result.verdict, result.hidden_size, open_channels(result)) == ("holds", None, set())
    assert [route.top_k for route in result.server_findings.routes] == [5] * 4
    assert result.server_findings.traffic.requests < 4 * 150


def test_the_cheapest_channel_is_taken_and_only_the_columns_that_the_width_needs(audit):
    standin = Compatible(Engine(size=2900), cap=10**6, chosen_limit=999, gives_ids=True, bias="applied", **FORCED)
    measured = audit(standin).server_findings.measurement
    assert (measured.channel, measured.columns) == ("logprob_token_ids", 80)


@pytest.mark.parametrize(("cap", "over_cap"), [(0, "refused"), (1, "refused"), (13, "refused"), (17, "cut")])
def test_the_cap_is_found_exactly(audit, cap, over_cap):
    result = audit(Compatible(cap=cap, over_cap=over_cap, legacy_shape=False))
    assert (verdict_there(result), result.server_findings.routes[0].top_k) == ("holds", cap)


def test_a_long_list_is_safe_only_if_the_model_is_known_to_be_wider(audit):
    assert audit(Compatible(Engine(width=128), cap=100, meta={"n_embd": 128}), route=()).verdict == "holds"
    assert findings(audit(Compatible(Engine(width=128), cap=100)))["top_k"].verdict == "inconclusive"
    assert audit(Compatible(cap=100, meta={"n_embd": 16})).verdict == "leaks"


def test_lists_that_share_their_tokens_give_the_width(audit):
    engine = Engine()
    engine.bias[300:400] += 12
    result = audit(Compatible(engine, cap=100))
    assert (result.verdict, result.hidden_size) == ("leaks", 16)


def test_a_sampled_tokens_value_is_a_channel_with_no_steering_at_all(audit):
    hot, warm = audit(Compatible(hottest=100, **FORCED)), audit(Compatible(**FORCED))
    assert (hot.verdict, open_channels(hot)) == ("leaks", {"sampled_token"})
    assert (verdict_there(warm), open_channels(warm)) == ("inconclusive", {"sampled_token"})


def test_a_bias_that_is_silently_clamped_is_not_called_ignored(audit):
    result = audit(Compatible(bias="applied", bias_limit=2, gives_ids=True))
    assert (verdict_there(result), result.server_findings.routes[0].bias) == ("inconclusive", "weak")


def test_a_server_that_takes_only_negative_biases_does_not_hold(audit):
    standin = Compatible(bias="applied")
    standin.before = lambda _, body: body and max(body.get("logit_bias", {0: 0}).values()) > 0 and refusal("too high")
    result = audit(standin)
    assert (verdict_there(result), open_channels(result)) == ("inconclusive", {"bias_only"})


def test_a_first_token_without_text_is_not_taken_for_an_ignored_field():
    """So it is with a reasoning model."""
    standin = Compatible(bias="applied", cap=6)
    standin.edit = lambda reply, _: reply["choices"][0].update(message={"content": None})
    with hosted(standin) as url, guarded(url) as shut:
        verdicts = [verdict_there(holdback.audit(each, route="/v1/chat/completions", rate=1e6)) for each in (url, shut)]
    assert verdicts == ["inconclusive", "holds"]


def test_a_filter_that_forgets_streams_is_found(audit):
    standin = Compatible(cap=10**6)
    standin.before = lambda _, body: body and body.get("logprobs") and not body.get("stream") and refusal("no")
    result = audit(standin)
    assert (result.hidden_size, findings(result)["top_k"].route) == (16, "/v1/completions (streamed)")


@pytest.mark.parametrize("stated", [8, 48])
def test_the_stated_width_is_a_finding_and_never_the_measurement(audit, stated):
    assert audit(Compatible(cap=10**6, meta={"n_embd": stated})).hidden_size == 16
    shut = audit(Compatible(meta={"n_embd": stated}))
    assert (verdict_there(shut), shut.hidden_size, shut.server_findings.stated_width) == ("holds", None, stated)
    assert findings(shut)["metadata"].curl.endswith("/v1/models")


def test_outputs_with_no_gap_are_inconclusive(audit):
    result = audit(Compatible(Engine(width=400, size=300), cap=10**6, gives_ids=True))
    assert (verdict_there(result), result.hidden_size) == ("inconclusive", None)
    assert "no gap" in said(result)


def test_rounded_and_half_precision_values_are_noticed_and_still_leak(audit):
    rounded = audit(Compatible(cap=10**6, number=lambda value: round(value, 2)))
    engine = Engine()
    engine.round_logits = lambda logits: np.round(logits * 16) / 16
    halved = audit(Compatible(engine, cap=10**6))
    for result, step in ((rounded, 0.01), (halved, 1 / 16)):
        assert (result.hidden_size, result.server_findings.routes[0].step) == (16, step)


def test_layer_norm_and_a_soft_cap_are_read_through(audit):
    centred, capped = Engine(), Engine()
    centred.layer -= centred.layer.mean(1, keepdims=True)
    capped.round_logits = lambda logits: 10 * np.tanh(logits / 10)
    results = [audit(Compatible(engine, chosen_limit=64, gives_ids=True)) for engine in (centred, capped)]
    assert [(result.hidden_size, result.norm) for result in results] == [(16, "layer"), (16, "rms")]


def test_the_cost_of_the_whole_layer_and_the_outsiders_budget(audit):
    def judged(**options):
        return audit(Compatible(meta={"n_embd": 16, "n_vocab": 600}, **SHOWN), dry_run=True, price=10, **options)

    cost = findings(judged())["top_k_bias"].whole_layer
    assert cost.requests == 17 * 600 / 4
    assert 9 * cost.requests <= cost.tokens <= 12 * cost.requests
    assert cost.money == pytest.approx(cost.tokens / 1e5)
    verdicts = [
        findings(judged(adversary_budget=budget))["top_k_bias"].verdict
        for budget in (cost.requests, cost.requests - 1, 600)
    ]
    assert verdicts == ["leaks", "inconclusive", "holds"]


def test_an_assumed_size_never_earns_a_pass(audit):
    assert (
        findings(audit(Compatible(**SHOWN), dry_run=True, adversary_budget=10**6))["top_k_bias"].verdict
        == "inconclusive"
    )
