"""Real servers, bare and guarded, and the sampler's values against the weights."""

import shutil

import pytest
import torch
import transformers

import holdback
from holdback.auditing.server.sampler_probe import SamplerSearch
from holdback.ship.serve import app
from tests.deployment import deployed
from tests.support.llama_server import guarded, llama_server, needs_llama_cpp
from tests.support.ollama_server import needs_ollama, ollama_server
from tests.support.surveys import generating, open_channels
from tests.support.transformers_server import transformers_server
from tests.support.vllm_server import needs_vllm, vllm_server


@pytest.fixture(scope="module")
def ollama(model):
    with ollama_server(model.file) as url:
        yield url


@pytest.fixture(scope="module")
def vllm(model):
    with vllm_server(model.checkpoint) as url:
        yield url


@pytest.fixture(scope="module")
def halves(model, tmp_path_factory):
    """Of the model without its chat template."""
    home = tmp_path_factory.mktemp("halves")
    (shutil.copytree(model.checkpoint, home / "tiny") / "chat_template.jinja").unlink()
    holdback.split(home / "tiny", private="0", device="cpu", out=home)
    return home


def assert_reads_true_logits(url, route, model, numbers, tolerance=0.005):
    """Returns the search, and the ranks of the tokens that it read."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.checkpoint)
    network = transformers.AutoModelForCausalLM.from_pretrained(model.checkpoint)
    with generating(url, route) as generator, torch.no_grad():
        search = SamplerSearch(generator.caller)
        read = {number: logit for number in numbers if (logit := search.read(0, number))}
        logits = network(**tokenizer(generator.caller.server.prompt(0), return_tensors="pt")).logits[0, -1]
    assert len(read) >= len(numbers) / 2
    ranks = {}
    for number, (text, gap) in read.items():
        (token,) = tokenizer.encode(text)
        assert gap == pytest.approx(float(logits.max() - logits[token]), abs=tolerance)
        ranks[number] = int((logits >= logits[token]).sum())
    return search, ranks


@needs_llama_cpp
def test_the_sampler_of_llama_cpp_gives_the_logit_of_any_rank(model):
    with llama_server(model.file) as url:
        search, ranks = assert_reads_true_logits(url, "/v1/completions", model, (2, 10, 30, 50, 100, 190), 0.01)
    assert search.field == "min_p"
    assert all(abs(asked - rank) <= 1 for asked, rank in ranks.items())


@needs_llama_cpp
def test_llama_cpp_with_a_fixed_seed_leaks_only_without_the_guard(pair_writer):
    """Anthropic's route takes no seed, so the guard closes it to sampling."""
    with llama_server(pair_writer, "--seed", "5") as url, guarded(url) as shut:
        bare = holdback.audit(url, route="/v1/messages", rate=1e6)
        result = holdback.audit(shut, rate=1e6)
    assert "sampler" in open_channels(bare)
    assert (result.verdict, open_channels(result)) == ("holds", set())


@needs_ollama
@pytest.mark.parametrize(("route", "field"), [("/api/generate", "min_p"), ("/v1/completions", "top_p")])
def test_the_sampler_of_ollama_gives_true_logits(ollama, model, route, field):
    search, _ = assert_reads_true_logits(ollama, route, model, (2, 3, 4, 5), 0.02)
    assert (search.field, bool(search.high_seed)) == (field, True)


@needs_ollama
def test_ollama_leaks_bare_and_holds_behind_the_guard(ollama):
    bare = holdback.audit(ollama, rate=1e6, dry_run=True)
    assert (bare.verdict, bare.server_findings.server, bare.server_findings.stated_width) == ("leaks", "Ollama", 32)
    assert open_channels(bare) >= {"response_format", "sampler", "embeddings", "weights_export", "weights_change"}
    with guarded(ollama) as url:
        shut = holdback.audit(url, rate=1e6)
    assert (shut.verdict, open_channels(shut)) == ("holds", set())
    routes = {route.route for route in shut.server_findings.routes}
    assert routes >= {"/api/generate", "/api/chat (streamed)", "/v1/responses", "/v1/messages"}


def test_transformers_serve_leaks_bare_and_holds_behind_the_guard(model):
    options = {"served_model": str(model.checkpoint), "rate": 1e6}
    with transformers_server(model.checkpoint) as url, guarded(url) as shut:
        bare, behind = holdback.audit(url, dry_run=True, **options), holdback.audit(shut, **options)
    assert (bare.verdict, open_channels(bare) >= {"bias_only", "sampler", "weights_change"}) == ("leaks", True)
    assert (behind.verdict, open_channels(behind)) == ("holds", set())


@needs_vllm
def test_vllm_leaks_its_layer_bare_and_holds_behind_the_guard(vllm, model):
    bare = holdback.audit(vllm, rate=1e6, weights=model.checkpoint)
    assert (bare.verdict, bare.hidden_size, bare.linear_error < 1e-5) == ("leaks", 32, True)
    assert open_channels(bare) >= {"logprob_token_ids", "prompt_logprobs", "allowed_token_ids", "scores", "sampler"}
    with guarded(vllm) as url:
        shut = holdback.audit(url, rate=1e6)
    assert (shut.verdict, open_channels(shut), len(shut.server_findings.routes)) == ("holds", set(), 8)


@needs_vllm
def test_the_sampler_of_vllm_gives_true_logits(vllm, model):
    assert_reads_true_logits(vllm, "/v1/completions", model, range(1, 9))


def test_serve_holds_even_with_no_chat_template(halves):
    with deployed.served(halves, whole=True) as url:
        result = holdback.audit(url, rate=1e6)
    assert (result.verdict, result.server_findings.traffic.requests < 400) == ("holds", True)
    assert {route.route.split()[0] for route in result.server_findings.routes} == {"/v1/completions"}


def test_the_sampler_of_serve_would_give_true_logits_without_its_guard(halves, model, monkeypatch):
    monkeypatch.setattr(app, "GuardMiddleware", lambda inner, _, marker: inner)
    with deployed.served(halves, whole=True) as url:
        assert_reads_true_logits(url, "/v1/completions", model, range(1, 7))
