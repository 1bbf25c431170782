"""A real llama-server, with a GGUF file that the tests write."""

import itertools
import json
import shutil
import subprocess

import openai
import pytest

import holdback
from holdback.auditing.server.channels import read_tokens
from holdback.guarding import sampling
from tests.guard.servers import commanded
from tests.support.gguf_files import quantise, tiny_llama, write_gguf
from tests.support.llama_server import guarded, llama_server, needs_llama_cpp
from tests.support.surveys import findings, open_channels, surveyed, verdict_there

pytestmark = needs_llama_cpp
WIDTH = 32
ONE_ROUTE = {"route": "/v1/completions", "rate": 1e6}
ALL_OPEN = {
    *("top_k", "post_sampling_probs", "sampled_token", "grammar", "sampler", "truncation"),
    *("top_k_bias", "top_1_bias", "forced_by_bias", "bias_only"),
}


@pytest.fixture(scope="module")
def served(model):
    with llama_server(model.file) as model.url:
        yield model


def test_the_audit_finds_the_width_and_the_layer_and_exits_1(served, command, tmp_path):
    done = command(f"audit {served.url}/v1 --weights {served.file} --rate 1e6 --price 2 --json --out run")
    stored = json.loads(done.out)
    assert (done.code, stored["verdict"], stored["hidden_size"], stored["norm"]) == (1, "leaks", WIDTH, "rms")
    assert stored["linear_error"] < 1e-4
    result = holdback.load_result(tmp_path / "run")
    assert [route.top_k for route in result.server_findings.routes] == [934] * 3
    assert open_channels(result, "/completion") == ALL_OPEN | {"response_format"}
    assert open_channels(result, "/v1/completions") == ALL_OPEN | {"response_format", "n_probs"}
    assert open_channels(result, "/v1/chat/completions") >= ALL_OPEN | {"n_probs"}
    for finding in result.server_findings.findings:
        assert f"holdback guard {served.url}`" in finding.fix
        assert [reference.split()[0] for reference in finding.references][:2] == ["OWASP", "MITRE"]
        assert ("AISVS C11.3" in finding.references[-1]) == (finding.channel != "metadata")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_lines_show_what_they_claim(served, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    found = findings(holdback.audit(served.url, dry_run=True, **ONE_ROUTE))

    def run(channel):
        return json.loads(subprocess.run(found[channel].curl, shell=True, capture_output=True, check=True).stdout)

    def position(channel):
        return run(channel)["choices"][0]["logprobs"]["content"][0]

    assert run("metadata")["data"][0]["meta"]["n_embd"] == WIDTH
    assert len(position("n_probs")["top_logprobs"]) == 934
    for channel in ("forced_by_bias", "grammar", "sampled_token"):
        assert -100 < (entry := position(channel))["logprob"] < entry["top_logprobs"][-1]["logprob"]
    assert len(position("top_k_bias")["top_probs"]) == 5


def test_every_channel_agrees_with_the_whole_list(served):
    with surveyed(served.url) as survey:
        channels = survey.routes[0].channels
        truth = channels["top_k"].extractor.read(0, range(934))
        for channel in ("post_sampling_probs", "top_k_bias", "top_1_bias", "forced_by_bias", "grammar", "bias_only"):
            tokens = list(itertools.islice(channels[channel].extractor.columns(), 8))
            values = read_tokens(channels[channel].extractor, 0, tokens)
            misses = [values[token] - truth[token] for token in tokens]
            assert max(misses) - min(misses) <= {"bias_only": 0.02, "top_1_bias": 5e-3}.get(channel, 1e-4), channel


def test_a_quantised_file_leaks_the_layer_that_is_served(served):
    with llama_server(file := quantise(served.file, "Q8_0")) as url:
        result = holdback.audit(url, weights=file, **ONE_ROUTE)
        original = holdback.audit(url, weights=served.checkpoint, **ONE_ROUTE)
    assert (result.verdict, result.hidden_size, original.hidden_size) == ("leaks", WIDTH, WIDTH)
    assert result.linear_error < 1e-4 < 1e-3 < original.linear_error < 2e-2


def test_a_full_audit_gives_the_layer_up_to_a_rotation(tmp_path):
    with llama_server(file := write_gguf(*tiny_llama(width=8), tmp_path / "narrow.gguf")) as url:
        result = holdback.audit(url, weights=file, full=True, **ONE_ROUTE)
    assert (result.hidden_size, result.rotation.status) == (8, "found")
    assert result.rotation_error < 1e-2


def test_behind_the_guard_the_audit_exits_0_and_chat_is_the_same(pair_writer, command):
    with llama_server(pair_writer) as bare, commanded("guard", bare, "--port", 0) as guard:
        done = command(f"audit {guard.url}/v1 --rate 1e6 --json")
        answers = [chat(url) for url in (bare, guard.url)]
    result = json.loads(done.out)
    assert (done.code, result["verdict"], result["hidden_size"]) == (0, "holds", None)
    assert {channel["open"] for channel in result["channels"]} == {False}
    assert (result["server_findings"]["findings"], len(result["server_findings"]["routes"])) == ([], 8)
    assert answers[0] == answers[1]
    assert all(answers[0])


def chat(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:

        def create(text, **options):
            messages = [{"role": "user", "content": text}]
            return client.chat.completions.create(model="tiny", messages=messages, max_tokens=3, **options)

        stream = create("hello", temperature=0, stream=True)
        return [
            create("hello", temperature=0).choices[0].message.content,
            "".join(chunk.choices[0].delta.content or "" for chunk in stream),
        ]


def test_a_guard_that_passes_seeds_and_settings_as_the_first_release_did_leaks(served, monkeypatch):
    monkeypatch.setattr(sampling, "replacement_seed", lambda _, settings, __: settings.get("seed", -1))
    monkeypatch.setattr(sampling, "rounded", lambda _: {})
    with guarded(served.url) as url:
        result = holdback.audit(url, **ONE_ROUTE)
    assert (result.verdict, open_channels(result)) == ("leaks", {"sampler"})
    assert "a search on min_p read logits" in findings(result)["sampler"].evidence


@pytest.mark.parametrize(
    ("policy", "verdict", "channels"),
    [
        ({"top_logprobs": 0}, "holds", set()),
        ({"top_logprobs": 20, "decimals": 2}, "holds", set()),
        ({"noise": 0.1}, "holds", set()),
        ({"allow_schemas": True}, "leaks", {"choice"}),
        ({"bias_tokens": 1}, "leaks", {"bias_only"}),
        ({"bias_tokens": 300, "bias_limit": 30}, "leaks", {"bias_only"}),
        ({"bias_tokens": 1, "bias_limit": 0.5}, "inconclusive", {"bias_only"}),
    ],
)
def test_what_remains_under_the_guards_options(served, policy, verdict, channels):
    with guarded(served.url, **policy) as url:
        result = holdback.audit(url, weights=served.file, route="/v1/chat/completions", rate=1e6, budget=1000)
    assert (verdict_there(result), open_channels(result)) == (verdict, channels)
    if verdict == "leaks" and "bias_tokens" in policy:
        assert findings(result)["bias_only"].whole_layer.requests == (WIDTH + 1) * 934 * 10
        assert "--bias-tokens" in findings(result)["bias_only"].fix


def test_with_no_metadata_and_with_noise_whole_lists_still_give_the_width(served):
    with guarded(served.url, top_logprobs=1000, noise=0.02, decimals=2) as url:
        result = holdback.audit(url, **ONE_ROUTE)
    assert (result.hidden_size, result.server_findings.stated_width) == (WIDTH, None)
    assert "--top-logprobs 20" in findings(result)["top_k"].fix


def test_a_head_that_is_the_public_bases_is_no_loss(served, tmp_path):
    def audited(weights, base):
        return holdback.audit(served.url, weights=weights, base=base, **ONE_ROUTE)

    def relative(seed, name):
        """It has the last layer of the model of that seed, and another first layer."""
        network, tokenizer = tiny_llama(WIDTH, seed)
        network.model.layers[0].mlp.up_proj.weight.data += 0.01
        return write_gguf(network, tokenizer, tmp_path / name)

    public = audited(served.file, relative(0, "base.gguf"))
    assert (public.server_findings.head_is_public, public.hidden_size) == (True, WIDTH)
    assert {finding.verdict for finding in public.server_findings.findings} == {"holds"}
    # The second owner names weights whose last layer is public, but they are not the ones that are served.
    other = write_gguf(*tiny_llama(WIDTH, seed=1), tmp_path / "other.gguf")
    for result in (audited(served.file, other), audited(relative(1, "tuned.gguf"), other)):
        assert (result.verdict, result.server_findings.head_is_public) == ("leaks", False)
    for itself in (served.file, served.checkpoint):
        with pytest.raises(holdback.InputError, match="cannot be its own base"):
            audited(served.file, itself)
