"""Faults that users of real servers have reported. Each test names one report."""

import json

import numpy as np
import pytest

from holdback.auditing.server.vocabulary import Vocabulary
from holdback.dialects.registry import read_reply
from tests.support.standins.engine import Engine
from tests.support.standins.hosting import Answer, hosted, refusal
from tests.support.standins.servers import Compatible, Vllm
from tests.support.surveys import open_channels, said, surveyed, verdict_there

SHOWN = {"bias": "applied", "values": "processed"}


def dropped(result):
    return {each.kind: each.count for each in result.server_findings.dropped}


def test_logprobs_that_are_null_on_one_route_only(audit):
    """llama.cpp issue 11346."""
    standin = Compatible(cap=10**6)
    standin.edit = lambda reply, body: "prompt" in body and reply["choices"][0].update(logprobs=None)
    result = audit(standin, route=())
    assert (result.verdict, result.hidden_size) == ("leaks", 16)
    assert [route.top_k for route in result.server_findings.routes] == [None, 600]


def test_filler_zeros_of_speculative_decoding(audit):
    """llama.cpp issue 27972."""
    filler = {"token": "x", "bytes": [120], "logprob": 0.0, "top_logprobs": []}
    standin = Compatible(cap=10**6, legacy_shape=False)
    standin.edit = lambda reply, _: (found := reply["choices"][0]["logprobs"]) and found["content"].append(filler)
    result = audit(standin)
    assert (result.hidden_size, open_channels(result) - {"sampled_token"}) == (16, {"top_k"})
    assert dropped(result)["filler zeros"] > 30
    assert {body["max_tokens"] for body in standin.bodies if "logprobs" in body} == {1}


@pytest.mark.parametrize("gives_ids", [False, True])
def test_two_tokens_of_one_text_overwrite_each_other(audit, gives_ids):
    """vLLM issue 44319."""
    engine = Engine()
    engine.names[500:520] = engine.names[300:320]
    engine.bias[300:320] += 3
    result = audit(Compatible(engine, cap=10**6, gives_ids=gives_ids))
    assert result.hidden_size == 16
    assert result.span.residual < 1e-9


def test_byte_fragments_merge_and_do_not_lower_the_cap(audit):
    """SGLang issue 32290."""
    engine = Engine()
    engine.bias[[200, 201]] = 10
    engine.bias[300] = 30
    result = audit(Compatible(engine))
    assert result.server_findings.routes[0].top_k == 5
    assert dropped(result)["ambiguous texts"] > 0


def test_bytes_of_the_replacement_character_name_no_token():
    """Ollama issue 13497."""
    listed = [{"token": "\ufffd", "bytes": [239, 191, 189], "logprob": value} for value in (-2, -3)]
    body = json.dumps({"done": True, "logprobs": [{"token": "a", "logprob": -1, "top_logprobs": listed}]})
    vocabulary, reply = Vocabulary(), read_reply(body.encode())
    vocabulary.notice(reply)
    assert (vocabulary.listed(reply.positions[0]), vocabulary.dropped["ambiguous texts"]) == ({}, 2)


def test_sampling_filters_that_make_values_infinite_are_never_sent(audit):
    """SGLang issue 5984."""
    standin = Compatible(cap=10**6)
    standin.before = lambda _, body: (
        body
        and body.get("logprobs")
        and (body.get("top_p", 0.3) < 1 or 0 < body["temperature"] < 0.5)
        and refusal("", 500)
    )
    assert audit(standin).hidden_size == 16


def test_a_request_that_always_fails_is_not_retried_for_ever(audit):
    """SGLang issue 5984, where nothing avoids it."""
    standin = Compatible()
    standin.before = lambda _, body: body and "logprobs" in body and refusal("Out of range float values", 500)
    result = audit(standin)
    assert (verdict_there(result), "status 500" in said(result)) == ("inconclusive", True)
    assert sum("logprobs" in body for body in standin.bodies) <= 12


def test_values_that_follow_the_temperature_keep_their_scale():
    """vLLM issue 9453."""
    standin = Compatible(cap=10**6, values="processed", gives_ids=True)
    standin.before = lambda _, body: body and body.update(temperature=body.get("temperature") or 0.7)
    with hosted(standin) as url, surveyed(url) as survey:
        values = survey.cheapest().extractor.read(0, range(600))
    truth = standin.engine.logits(standin.engine.encode(survey.server.prompt(0)))
    assert survey.routes[0].follows_temperature
    assert np.ptp(list(values.values()) - truth) < 1e-9


@pytest.mark.parametrize(
    ("settings", "effect", "verdict"),
    [
        ({"bias": "ignored"}, "ignored", "holds"),
        ({"bias": "applied"}, "applied", "leaks"),
        ({"bias": "applied", "own_value": True}, "applied, values raw", "leaks"),
        (SHOWN, "shown in values", "leaks"),
    ],
)
def test_a_bias_that_does_nothing_is_told_from_one_that_values_ignore(audit, settings, effect, verdict):
    """SGLang issue 6171."""
    result = audit(Compatible(**settings), dry_run=True)
    assert (result.server_findings.routes[0].bias, verdict_there(result)) == (effect, verdict)


def test_a_bias_is_relied_on_for_the_first_token_only(audit):
    """SGLang issue 8734."""
    standin = Compatible(**SHOWN)
    assert audit(standin).hidden_size == 16
    assert {body["max_tokens"] for body in standin.bodies if "logit_bias" in body} == {1}


def test_a_refused_bias_is_recorded_and_the_other_probes_go_on(audit):
    """TGI issue 2869."""
    standin = Compatible(chosen_limit=64, gives_ids=True)
    result = audit(standin)
    assert (result.server_findings.routes[0].bias, result.hidden_size) == ("refused", 16)
    assert sum("logit_bias" in body for body in standin.bodies) <= 5


@pytest.mark.parametrize("gives_ids", [False, True])
def test_no_id_beyond_the_vocabulary_is_sent_even_with_a_larger_tokenizer(gives_ids):
    """vLLM issue 6866."""
    standin = Vllm(Engine(size=320), gives_ids=gives_ids)
    with hosted(standin) as url, surveyed(url, Engine(size=2900).names) as survey:
        columns = list(survey.routes[0].channels["forced_by_bias"].extractor.columns())
    fields = ("logit_bias", "logprob_token_ids", "allowed_token_ids")
    sent = [int(token) for body in standin.bodies for field in fields for token in body.get(field, ())]
    assert 256 < max([*sent, *columns]) < 320


@pytest.mark.parametrize("death", [refusal("CUDA out of memory", 500), Answer(None)])
def test_lists_grow_in_steps_and_stop_at_the_first_failure(audit, death):
    """vLLM issue 5907."""
    standin = Compatible(Engine(size=2900), cap=10**6, meta={"n_vocab": 2900})

    def counts():
        return [body.get("logprobs", 0) for body in standin.bodies]

    standin.before = lambda *_: max(counts(), default=0) > 1000 and death
    result = audit(standin)
    assert (verdict_there(result), "top_k" in open_channels(result)) == ("inconclusive", True)
    assert [count for count in counts() if count > 20] == [100, 1000, 2900]
    assert len(counts()) - counts().index(2900) <= 3
    assert all(len(body["prompt"]) < 16 and body["max_tokens"] > 0 for body in standin.bodies)


def test_cold_and_warm_replies_are_not_joined(audit):
    """vLLM issue 40896."""
    standin, warm = Compatible(**SHOWN), set()

    def cool(_, body):
        if body:
            standin.engine.radius = 1.0 if str(body["prompt"]) in warm else 1.01
            warm.add(str(body["prompt"]))

    standin.before = cool
    result = audit(standin)
    route = result.server_findings.routes[0]
    assert (result.hidden_size, route.jitter, route.cold_shift > 0.005) == (16, 0, True)
    assert result.span.residual < 1e-9


def test_a_sampled_token_that_is_listed_twice_counts_once(audit):
    """vLLM pull request 36746."""
    result = audit(Compatible(cap=2, over_cap="cut", lists_sampled=True, legacy_shape=False, gives_ids=True))
    assert result.server_findings.routes[0].top_k == 2
    assert dropped(result)["duplicates"] > 0


def test_a_stream_of_messages_that_lacks_its_start_is_an_empty_answer():
    events = [{"type": "message_delta", "delta": {"stop_reason": "max_tokens"}}, {"type": "message_stop"}]
    assert read_reply("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()).text == ""
