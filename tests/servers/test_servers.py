"""The servers that cannot run here, as stand-ins built from their contracts."""

from tests.support.standins.engine import Engine
from tests.support.standins.hosting import refusal
from tests.support.standins.servers import Compatible, Ollama, Sglang, Tgi, Vllm
from tests.support.surveys import findings, open_channels


def test_vllm_leaks_past_its_cap(audit):
    result = audit(Vllm(), route=())
    assert (result.verdict, result.hidden_size, result.server_findings.server) == ("leaks", 16, "vLLM")
    for route in result.server_findings.routes:
        assert (route.top_k, route.bias) == (20, "applied, values raw")
        assert open_channels(result, route.route) == {
            *("logprob_token_ids", "prompt_logprobs", "sampled_token", "forced_by_bias", "bias_only"),
            *("allowed_token_ids", "grammar", "response_format"),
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
    assert {"top_k", "token_ids_logprob", "prompt_logprobs", "grammar"} <= open_channels(result, "/generate")
    assert {"top_k", "top_k_bias", "top_1_bias"} <= open_channels(result, "/v1/chat/completions")
    assert max((body.get("sampling_params") and body.get("top_logprobs_num")) or 0 for body in standin.bodies) == 600


def test_tgi_leaks_through_its_grammar_and_its_prefill(audit):
    result = audit(Tgi(prefill=True), route=())
    assert (result.verdict, result.hidden_size, result.server_findings.server) == ("leaks", 16, "TGI")
    assert open_channels(result, "/generate") == {"grammar", "response_format", "prompt_logprobs", "sampled_token"}
    assert [route.top_k for route in result.server_findings.routes] == [5, None, 5]
    assert "--enable-prefill-logprobs" in findings(result)["prompt_logprobs"].fix


def test_ollama_leaks_through_its_format_and_states_the_width(audit):
    result = audit(Ollama(Engine(width=8)), route=())
    server = result.server_findings
    assert (result.verdict, result.hidden_size, server.server, server.stated_width) == ("leaks", 8, "Ollama", 8)
    for route in ("/api/generate", "/api/chat", "/v1/chat/completions"):
        assert open_channels(result, route) == {"response_format", "sampled_token"}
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
