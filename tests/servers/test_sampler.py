"""The sampler as a channel, on stand-ins whose logits are known."""

import numpy as np
import pytest

from holdback.auditing.server.sampler_probe import SamplerSearch
from holdback.dialects.llama_cpp import HIGH_SEEDS
from tests.support.standins.engine import Engine
from tests.support.standins.hosting import hosted
from tests.support.standins.servers import Compatible, as_sent, rekeyed
from tests.support.surveys import findings, generating, open_channels, verdict_there

REAL = ("temperature", "top_p", "min_p")


def rounded(settings):
    return {name: round(value, 2) + 0.0 if name in REAL else value for name, value in settings.items()}


def forgetting(name):
    return lambda body: rekeyed({key: value for key, value in body.items() if key != name})


GATEWAYS = {
    "passes seeds": as_sent,
    "has a fixed default seed": lambda body: rekeyed(body) or 7,
    "rounds settings only in its hash": lambda body: rekeyed(rounded({"min_p": 0, **body})),
    "forgets streams": lambda body: as_sent(body) if body.get("stream") else rekeyed(body),
    **{f"leaves {name} out of its hash": forgetting(name) for name in (*REAL, "top_k")},
}


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("gateway", GATEWAYS)
def test_a_draw_that_outlasts_a_change_of_settings_leaks(audit, gateway, cumulative):
    engine = Engine()
    engine.cumulative = cumulative
    # That hash shows only where min_p cuts a sample, so most must lie far below the likeliest token.
    engine.bias[300] = 16 * gateway.startswith("rounds")
    result = audit(Compatible(engine, seed_of=GATEWAYS[gateway], logprobs=False))
    assert (result.verdict, open_channels(result)) == ("leaks", {"sampler"})
    assert findings(result)["sampler"].whole_layer.requests == 4097 * 128_000 * 13


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("gateway", ["rekeys", "rounds and rekeys", "ignores seeds"])
def test_a_new_draw_for_each_setting_holds(audit, gateway, seed):
    standin = Compatible(logprobs=False, seed_of=(lambda _: None) if gateway == "ignores seeds" else rekeyed)
    if gateway == "rounds and rekeys":
        standin.before = lambda _, body: body and body.update(rounded(body))
    assert verdict_there(audit(standin, seed=seed)) == "holds"


def test_a_setting_that_is_dropped_is_not_taken_for_one_that_keeps_the_draw(audit):
    standin = Compatible(logprobs=False)
    standin.before = lambda _, body: body and [body.pop(name, None) for name in ("min_p", "repeat_penalty")] and None
    assert verdict_there(audit(standin)) == "holds"


def test_only_answers_that_are_all_the_likeliest_count_as_not_varying(audit):
    greedy, garbled = Compatible(logprobs=False), Compatible(logprobs=False, seed_of=as_sent)
    greedy.before = lambda _, body: body and body.update(temperature=0)
    garbled.edit = lambda reply, body: body["temperature"] and reply["choices"][0].update(text="\ufffd")
    assert [verdict_there(audit(standin)) for standin in (greedy, garbled)] == ["holds", "inconclusive"]


@pytest.mark.parametrize("cumulative", [False, True])
def test_the_values_that_are_read_on_an_unknown_sampler_are_true_logits(cumulative):
    engine = Engine()
    engine.cumulative = cumulative
    with hosted(Compatible(engine, seed_of=as_sent)) as url, generating(url) as generator:
        search = SamplerSearch(generator.caller)
        read = list(filter(None, (search.read(0, seed) for seed in range(1, 17))))
        logits = engine.logits(engine.encode(generator.caller.server.prompt(0)))
    assert (search.high_seed, search.field, len(read) >= 4) == (None, "min_p", True)
    for text, gap in read:
        tokens = slice(None) if cumulative else engine.names.index(text.encode())
        assert np.abs(logits.max() - logits[tokens] - gap).min() < 0.003


def test_the_high_seeds_draw_just_below_one():
    for seed in HIGH_SEEDS:
        _, high = np.random.RandomState(seed).randint(2**32, size=2, dtype=np.uint32)
        assert high > (1 - 1e-8) * 2**32
