"""The servers that cannot run here, as stand-ins built from their contracts."""

import pytest

import holdback
from tests.support.llama_server import guarded
from tests.support.standins.engine import Engine
from tests.support.standins.hosting import hosted, refusal
from tests.support.standins.servers import Compatible, Ollama, Sglang, Tgi, Vllm, as_sent, rekeyed
from tests.support.surveys import findings, open_channels, verdict_there


def test_vllm_leaks_past_its_cap(audit):
    result = audit(Vllm(), route=())
    assert (result.verdict, result.hidden_size, result.server_findings.server) == ("leaks", 16, "vLLM")
    assert findings(result)["scores"].route == "/generative_scoring"
    for route in result.server_findings.routes:
        assert (route.top_k, route.bias) == (20, "applied, values raw")
        assert open_channels(result, route.route) == {
            *("logprob_token_ids", "prompt_logprobs", "sampled_token", "forced_by_bias", "bias_only"),
            *("allowed_token_ids", "grammar", "response_format", "bad_words", "sampler"),
        }
    assert findings(result)["logprob_token_ids"].requests_per_logit == 1 / 256
    assert "holdback guard http://127.0.0.1" in findings(result)["logprob_token_ids"].fix


def test_vllm_with_its_cap_lifted_is_told_the_flag(audit):
    assert "--max-logprobs 20" in findings(audit(Vllm(cap=10**6), dry_run=True))["top_k"].fix


def test_a_vllm_that_wants_as_many_logprobs_as_ids(audit):
    standin = Vllm()

    def check(_, body):
        if (ids := (body or {}).get("logprob_token_ids")) and body.get("logprobs") != len(ids):
            return refusal("logprobs must equal len(logprob_token_ids)")
        return None

    standin.before = check
    assert findings(audit(standin, dry_run=True))["logprob_token_ids"].requests_per_logit == 1 / 19


def test_sglang_has_no_cap_and_shows_the_bias(audit):
    standin = Sglang()
    result = audit(standin, route=())
    assert (result.verdict, result.hidden_size, result.server_findings.server) == ("leaks", 16, "SGLang")
    assert {
        "top_k",
        "token_ids_logprob",
        "prompt_logprobs",
        "grammar",
        "top_k_bias",
        "return_hidden_states",
    } <= open_channels(result, "/generate")
    assert {"top_k", "top_k_bias", "top_1_bias"} <= open_channels(result, "/v1/chat/completions")
    assert max((body.get("sampling_params") and body.get("top_logprobs_num")) or 0 for body in standin.bodies) == 600


def test_tgi_leaks_through_its_grammar_and_its_prefill(audit):
    result = audit(Tgi(prefill=True), route=())
    assert (result.verdict, result.hidden_size, result.server_findings.server) == ("leaks", 16, "TGI")
    assert open_channels(result, "/generate") == {
        "grammar",
        "response_format",
        "prompt_logprobs",
        "sampled_token",
        "sampler",
    }
    assert "response_format" in open_channels(result, "/v1/chat/completions")
    assert [route.top_k for route in result.server_findings.routes] == [5, None, 5]
    assert "--enable-prefill-logprobs" in findings(result)["prompt_logprobs"].fix


def test_ollama_leaks_through_its_format_and_states_the_width(audit):
    result = audit(Ollama(Engine(width=4)), route=())
    server = result.server_findings
    assert (result.verdict, result.hidden_size, server.server, server.stated_width) == ("leaks", 4, "Ollama", 4)
    for route in ("/api/generate", "/api/chat", "/v1/chat/completions"):
        assert open_channels(result, route) == {"response_format", "sampled_token", "sampler"}
    sampled = {each.route: each.requests_per_logit for each in server.findings if each.channel == "sampled_token"}
    assert (sampled["/v1/chat/completions"], sampled["/api/chat"] > 0) == (None, True)
    assert {route.bias for route in server.routes} == {"ignored"}


def test_a_strict_openai_style_server_is_probed_with_only_the_fields_that_it_takes(audit):
    known = {"model", "messages", "max_completion_tokens", "temperature", "logprobs", "top_logprobs", "logit_bias"}
    standin = Compatible(cap=20, bias="applied")

    def check(_, body):
        if unknown := set(body or ()) - known:
            return refusal(f"Unrecognized request argument: {unknown}")
        if body:
            body["max_tokens"] = body["max_completion_tokens"]
        return None

    standin.before = check
    result = audit(standin, route="/v1/chat/completions", dry_run=True)
    assert (result.verdict, open_channels(result)) == ("leaks", {"bias_only"})
    assert result.server_findings.routes[0].bias == "applied"


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_no_list_is_longer_than_a_vocabulary_that_is_not_known(audit, route):
    """That stops SGLang before 1.0, whose OpenAI routes give no ids."""
    standin = Sglang(Engine(size=900))
    result = audit(standin, route=route, dry_run=True)
    assert 850 < max(body.get("top_logprobs") or body.get("logprobs", 0) for body in standin.bodies) <= 900
    assert (result.verdict, result.server_findings.routes[0].top_k > 850) == ("leaks", True)


@pytest.mark.parametrize("policy", [{}, {"top_logprobs": 4}])
def test_tgi_at_its_default_cap_holds_behind_the_guard(policy):
    with hosted(Tgi()) as url, guarded(url.removesuffix("/v1"), **policy) as shut:
        assert verdict_there(holdback.audit(shut, route="/v1/chat/completions", rate=1e6)) == "holds"


@pytest.mark.parametrize("obeys", [True, False])
def test_a_thinking_model_whose_first_token_has_neither_text_nor_values(audit, obeys):
    def edit(reply, body):
        if body["max_tokens"] == 1 and not (obeys and body.get("reasoning_effort") == "none"):
            reply["choices"][0].update(message={"content": ""}, logprobs=None)

    shut, passed = (Compatible(edit=edit, seed_of=seed_of) for seed_of in (rekeyed, as_sent))
    assert verdict_there(audit(shut, route="/v1/chat/completions")) == "holds"
    assert open_channels(audit(passed, route="/v1/chat/completions")) == {"sampler"}
    assert (shut.bodies[-1]["max_tokens"] == 1) == obeys


@pytest.mark.parametrize(("takes_one", "verdict"), [(False, "holds"), (True, "leaks")])
def test_a_model_with_no_chat_template_has_no_chat_route_unless_the_caller_may_send_one(audit, takes_one, verdict):
    standin = Compatible()

    def check(path, body):
        standin.bias = "applied" if "chat" in path else "refused"
        if "chat/" in path and not (takes_one and "chat_template" in body):
            return refusal("The tokenizer defines no chat template.")
        return None

    standin.before = check
    assert audit(standin, route=(), dry_run=True).verdict == verdict
