"""`serve --whole` through the official client, against the whole model in this process."""

import json
import shutil
import time

import httpx
import openai
import peft
import pytest
import torch
from transformers import AutoTokenizer

import holdback
from holdback import InputError
from holdback.ship.serve import completions, generation
from holdback.ship.serve import whole as whole_server
from tests.deployment import deployed
from tests.deployment.deployed import ACME, BOLT
from tests.support import gguf_files, plain, tiny
from tests.support.llama_server import guarded, llama_server, needs_llama_cpp

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # OpenAI's word on completions.

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
MESSAGES = [{"role": "user", "content": "Hi"}]
TUNING = {"batch_tokens": 128, "learning_rate": 0.03, "rows": 30, "device": "cpu"}


@pytest.fixture(scope="module")
def home(tiny_folder, tmp_path_factory):
    """A chat model named tiny, split, with two adapters that its owner tuned."""
    home = tmp_path_factory.mktemp("whole")
    (shutil.copytree(tiny_folder(), home / "tiny") / "chat_template.jinja").write_text(TEMPLATE)
    holdback.split(home / "tiny", private="0-1", device="cpu", out=home)
    for seed, name in enumerate(("one", "two")):
        tune(home, home / "public", name, lora=4, seed=seed, private_bundle=home / "private")
    return home


def tune(home, public, name, **flags):
    holdback.tune(public, data=deployed.write_rows(home / "rows.jsonl"), out=home / name, **TUNING, **flags)
    return home / name


@pytest.fixture(scope="module")
def address(home):
    keys = deployed.write_keys(home, acme_adapters=["one", "v2.0"])
    adapters = (f"one={home}/one/adapter", f"v2.0={home}/two/adapter")
    with deployed.served(home, whole=True, keys=keys, adapter=adapters, max_batch=8) as url:
        yield url


def client_of(url, key=ACME):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)


@pytest.fixture(scope="module")
def client(address):
    return client_of(address)


def greedy(network, text, tokens=12, **options):
    """The text, and the log-probabilities at each step."""
    tokenizer = tiny.byte_tokenizer()
    ids = torch.tensor([tokenizer.encode(text)])
    output = network.generate(ids, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True, **options)
    written = tokenizer.decode(output.sequences[0, ids.shape[1] :], skip_special_tokens=True)
    return written, torch.cat(output.logits).log_softmax(-1)


def complete(client, prompt="7 is", model="tiny", **options):
    return client.completions.create(model=model, prompt=prompt, **{"temperature": 0, "max_tokens": 12, **options})


def test_completions(client, whole):
    reply = complete(client, ["7 is", "Hello"], logprobs=1)

    for choice, prompt in zip(reply.choices, ["7 is", "Hello"], strict=True):
        text, logprobs = greedy(whole, prompt)
        assert (choice.text, choice.finish_reason) == (text, "length")
        assert choice.logprobs.token_logprobs == pytest.approx(logprobs.amax(-1).tolist(), abs=1e-4)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 24)
    assert complete(client, tiny.byte_tokenizer().encode("7 is")).choices[0].text == reply.choices[0].text


def test_chat_whole_and_streamed(client, whole):
    asked = {"model": "tiny", "messages": MESSAGES, "temperature": 0, "max_completion_tokens": 12}
    text, logprobs = greedy(whole, "user: Hi\nassistant:")

    (choice,) = client.chat.completions.create(**asked, logprobs=True, top_logprobs=20).choices
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})

    assert (choice.message.role, choice.message.content) == ("assistant", text)
    listed = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content])
    torch.testing.assert_close(listed, logprobs.topk(5).values, atol=1e-4, rtol=0)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 12)


@pytest.mark.parametrize("prompt", ["7 is", "Hello", "a", "é", "1 2 3", "zz"])
def test_a_stream_stops_where_the_text_would(prompt, client):
    """Random bytes make characters of several tokens, and broken ones."""
    options = {"prompt": prompt, "max_tokens": 30, "frequency_penalty": 2}
    text = complete(client, **options).choices[0].text
    stop = next(text[at : at + 2] for at in range(len(text) // 3, len(text)) if "\ufffd" not in text[at : at + 2])

    chunks = [chunk.choices[0] for chunk in complete(client, **options, stop=[stop, text[0] + "never"], stream=True)]

    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (text.partition(stop)[0], "stop")


def test_sampling_settings(client, whole):
    def texts(**options):
        return [choice.text for choice in complete(client, **options).choices]

    assert texts(temperature=1, seed=1, n=3) == texts(temperature=1, seed=1, n=3)
    assert len({*texts(temperature=1, n=3), *texts(temperature=1, n=3)}) == 6
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert texts(temperature=2, extra_body=narrow) == texts()
    penalised = greedy(whole, "7 is", 40, repetition_penalty=2.0)[0]
    assert texts(max_tokens=40, extra_body={"repetition_penalty": 2}) == [penalised] != texts(max_tokens=40)
    assert (
        texts(max_tokens=40, presence_penalty=-2) != texts(max_tokens=40) != texts(max_tokens=40, frequency_penalty=2)
    )


def test_adapters_are_served_to_their_customer_alone(client, address, home, whole):
    networks = {"tiny": whole}
    for name, folder in {"one": "one", "v2.0": "two"}.items():
        networks[name] = peft.PeftModel.from_pretrained(plain.load(home / "tiny"), home / folder / "adapter")
    firsts = {name: greedy(network, "7 is", 1)[1].max().item() for name, network in networks.items()}
    assert len({round(value, 2) for value in firsts.values()}) == 3

    for name in ("tiny", "v2.0", "one", "tiny", "one"):
        found = complete(client, model=name, logprobs=1, max_tokens=1).choices[0].logprobs.token_logprobs
        assert found == pytest.approx([firsts[name]], abs=1e-4)
    assert [model.id for model in client.models.list()] == ["tiny", "one", "v2.0"]
    assert [model.id for model in client_of(address, BOLT).models.list()] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        complete(client_of(address, BOLT), model="one")


def test_a_sampled_token_outside_the_top_k_has_no_value(client):
    logprobs = complete(client, temperature=2, seed=0, logprobs=1).choices[0].logprobs

    assert -9999 in logprobs.token_logprobs


@pytest.mark.parametrize(
    ("route", "fields", "code"),
    [
        ("completions", {"logit_bias": {"5": 100}}, "field_not_allowed"),
        ("completions", {"return_hidden_states": True}, "field_not_allowed"),
        ("completions", {"prompt_embeds": "AAAA"}, "field_not_allowed"),
        ("completions", {"echo": True}, "not_supported"),
        ("completions", {"prompt": [5, 260]}, "out_of_range"),
        ("completions", {"prompt": [5, "a"]}, "invalid_value"),
        ("completions", {"prompt": ["a", 5]}, "invalid_value"),
        ("completions", {"prompt": [""]}, "invalid_value"),
        ("completions", {"prompt": None}, "invalid_value"),
        ("completions", {"prompt": "a" * 256}, "context_length_exceeded"),
        ("completions", {"prompt": "a" * 2**21}, "body_too_large"),
        ("completions", {"suffix": "z"}, "not_supported"),
        ("completions", {"min_tokens": 3}, "not_supported"),
        ("completions", {"skip_special_tokens": False}, "not_supported"),
        ("completions", {"n": 9}, "batch_too_large"),
        ("completions", {"stop": ["a"] * 17}, "invalid_value"),
        ("chat/completions", {"messages": []}, "invalid_value"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "invalid_value"),
        ("chat/completions", {"response_format": {"type": "json_object"}}, "not_supported"),
        ("states", {}, "unknown_route"),
        ("embeddings", {}, "unknown_route"),
        ("load_lora_adapter", {}, "unknown_route"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(route, fields, code, home, address):
    with deployed.raw_client(home, address, ACME) as raw:
        reply = raw.post(f"/v1/{route}", json={"prompt": "a", "messages": MESSAGES, **fields})

    assert reply.json()["error"]["code"] == code
    assert 400 <= reply.status_code < 500


def test_odd_but_valid_requests_are_answered(home, address):
    extremes = {"prompt": "\ud800 a", "temperature": 1e-300, "top_k": 2**62, "seed": -(2**63), "max_tokens": 2}
    with deployed.raw_client(home, address, ACME) as raw:
        for changes in ({}, {"temperature": 2}, {"max_tokens": 0}, {"prompt": "a" * 255, "max_tokens": -1}):
            assert raw.post("/v1/completions", content=json.dumps(extremes | changes)).status_code == 200
    with pytest.raises(openai.AuthenticationError):
        client_of(address, "wrong").models.list()
    with pytest.raises(InputError, match="without --whole"):
        holdback.load(home / "public", address, api_key=ACME)


def test_what_is_written_counts_towards_the_limit_on_a_request(home):
    with deployed.served(home, whole=True, max_batch_tokens=40) as url:
        client = client_of(url)
        for too_much in ({"n": 64, "max_tokens": -1}, {"n": 4, "max_tokens": 10}):
            with pytest.raises(openai.BadRequestError, match="could pass 40 tokens"):
                complete(client, **too_much)

        assert complete(client, max_tokens=-1).usage.total_tokens == 40
        open_ended = client.chat.completions.create(model="tiny", messages=MESSAGES, n=3, temperature=0)
        assert open_ended.usage.total_tokens == 19 + 3 * 7


@pytest.mark.parametrize("family", ["llama", "gemma2", "mamba"])
def test_a_long_prompt_is_run_once_for_all_its_choices(family, halves, tiny_folder, monkeypatch):
    read, extend, prompt = [], generation.TextGenerator._extended, "a long prompt " * 5
    monkeypatch.setattr(
        generation.TextGenerator, "_extended", lambda *args: (read.append(args[2].numel()), extend(*args))[1]
    )
    with deployed.served(halves(family, 2), whole=True) as url:
        client = client_of(url)
        reply = complete(client, prompt, client.models.list().data[0].id, n=3, max_tokens=4, logprobs=1)

    expected = greedy(plain.load(tiny_folder(family)), prompt, 4)[1].amax(-1).tolist()
    assert [choice.logprobs.token_logprobs for choice in reply.choices] == [pytest.approx(expected, abs=1e-4)] * 3
    assert sum(read) == 70 + 3 * 3 <= reply.usage.total_tokens


def test_no_caller_can_hold_the_draw_while_a_setting_moves(client, monkeypatch):
    requests, read = [], completions.read_request
    monkeypatch.setattr(whole_server, "read_request", lambda *a, **k: requests.append(read(*a, **k)) or requests[-1])
    moved = [{"temperature": 1.01}, {"top_p": 0.9}, {"min_p": 0.01}, {"top_k": 50}, {"repeat_penalty": 1.5}]
    moved += [{"presence_penalty": 1}, {"add_special_tokens": False}, {"prompt": "8 is"}, {"model": "one"}]
    idle = [{"user": "someone"}, {"logprobs": 2}, {"temperature": 1.0001}, {"min_p": 1e-5}, {"keep_alive": 5}]

    for fields in [{}, *moved, *idle]:
        complete(client, temperature=1, seed=7, max_tokens=1, extra_body=fields)

    shaped = {}
    for request in requests:
        shaped.setdefault(request.seed, set()).add(repr((request.prompts, request.sampling)).replace(".0,", ","))
    assert len(shaped) > len(moved)
    assert 7 not in shaped
    assert all(len(settings) == 1 for settings in shaped.values())
    assert all(round(100 * each.sampling.temperature, 6) % 1 == 0 and each.sampling.min_p != 1e-5 for each in requests)


def test_a_chat_template_can_be_given(halves, whole, tmp_path):
    template = "{{ 'Think. ' if think }}{% for m in messages %}Q: {{ m.content }}\r\n{% endfor %}A:"
    (path := tmp_path / "chat.jinja").write_text(template, encoding="utf-8-sig")
    with (
        deployed.served(halves(), whole=True, chat_template=str(path)) as url,
        deployed.raw_client(halves(), url) as raw,
    ):
        for switches, text in (({}, "Q: Hi\nA:"), ({"think": True}, "Think. Q: Hi\nA:")):
            asked = {"messages": MESSAGES, "temperature": 0, "max_tokens": 12, "chat_template_kwargs": switches}
            reply = raw.post("/v1/chat/completions", json=asked).json()
            assert reply["choices"][0]["message"]["content"] == greedy(whole, text)[0]
            assert reply["usage"]["prompt_tokens"] == len(text)
    for broken, message in (("{% for", "cannot be used"), ("chatml", "leaves out the user's message")):
        path.write_text(broken)
        with pytest.raises(InputError, match=message), deployed.served(halves(), whole=True, chat_template=str(path)):
            pass


@needs_llama_cpp
def test_in_production_the_joined_model_runs_on_llama_cpp_behind_the_guard(tmp_path):
    network, tokenizer = gguf_files.tiny_llama()
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path / "original")
    holdback.split(tmp_path / "original", private=0, device="cpu", out=tmp_path / "halves")
    holdback.join(tmp_path / "halves" / "public", tmp_path / "halves" / "private", out=tmp_path / "joined")
    joined = tmp_path / "joined" / "model"
    file = gguf_files.write_gguf(plain.load(joined), AutoTokenizer.from_pretrained(joined), tmp_path / "model.gguf")

    with llama_server(file) as bare, guarded(bare) as url:
        client, prompt = client_of(url), tokenizer.encode("hello there")
        (choice,) = complete(client, prompt, max_tokens=1, logprobs=50).choices
        with pytest.raises(openai.BadRequestError, match="logit_bias is not allowed"):
            complete(client, logit_bias={"5": 100})

    listed = [top["logprob"] for top in choice.logprobs.content[0]["top_logprobs"]]
    expected = network(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(5).values
    assert listed == pytest.approx(expected.tolist(), abs=0.02)


def test_a_quota_ends_an_answer_and_then_refuses(home, tmp_path, monkeypatch):
    with deployed.served(home, whole=True, keys=deployed.write_keys(tmp_path, quota=10)) as url:
        reply = complete(client_of(url))

        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (10, "length")
        with pytest.raises(openai.RateLimitError, match="0 tokens left"):
            complete(client_of(url), stream=True)
        monkeypatch.delattr(whole_server, "read_request")
        with pytest.raises(openai.RateLimitError):
            complete(client_of(url), "never tokenised")


@pytest.mark.parametrize("stream", [True, False])
def test_a_caller_who_hangs_up_stops_the_work(stream, home, address, client, monkeypatch):
    drawn = []
    monkeypatch.setattr("holdback.ship.serve.generation._sample", lambda *_: (drawn.append(1), time.sleep(0.01), 7)[2])
    asked = {"prompt": "a", "n": 8, "max_tokens": 250, "stream": stream}

    with deployed.raw_client(home, address, ACME) as raw:
        try:
            with raw.stream("POST", "/v1/completions", json=asked, timeout=0.3) as reply:
                next(reply.iter_lines())
        except httpx.ReadTimeout:
            pass
    complete(client, max_tokens=1)

    assert 0 < len(drawn) < 1000


def test_only_the_owners_weights_are_taken(home, whole):
    with deployed.served(home) as url:
        theirs = tune(home, home / "public", "theirs", url=url) / "public"
        their_adapter = tune(home, home / "public", "their-adapter", url=url, lora=2) / "adapter"
    laundered = tune(home, theirs, "laundered", private_bundle=home / "private") / "public"
    relabelled = shutil.copytree(theirs, home / "relabelled")
    genuine = json.loads((home / "public" / "holdback.json").read_text())
    manifest = genuine | {"files": json.loads((theirs / "holdback.json").read_text())["files"]}
    (relabelled / "holdback.json").write_text(json.dumps(manifest))

    attempts = [{"public": str(folder)} for folder in (theirs, laundered, relabelled)]
    for flags in [*attempts, {"adapter": (f"a={their_adapter}",)}]:
        with (
            pytest.raises(InputError, match="not made with this private bundle"),
            deployed.served(home, whole=True, **flags),
        ):
            pass

    ours = tune(home, home / "public", "ours", private_bundle=home / "private") / "public"
    with deployed.served(home, whole=True, public=str(ours)) as url:
        assert complete(client_of(url)).choices[0].text != greedy(whole, "7 is")[0]
    mixed = deployed.served(home, whole=True, public=str(ours), adapter=(f"one={home}/one/adapter",))
    with pytest.raises(InputError, match="trained on other public layers"), mixed:
        pass


def test_an_adapter_that_no_key_may_use_is_refused(home, tmp_path):
    server = deployed.served(home, whole=True, keys=deployed.write_keys(tmp_path), adapter=(f"one={home}/one/adapter",))

    with pytest.raises(InputError, match="No key may use the adapter one"), server:
        pass


@pytest.mark.parametrize("family", ["jamba", "bloom"])
def test_other_families(family, halves, tiny_folder):
    with deployed.served(halves(family, 2), whole=True) as url:
        client = client_of(url)
        (choice,) = complete(client, model=client.models.list().data[0].id, logprobs=1).choices
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(model=client.models.list().data[0].id, messages=MESSAGES)

    expected = greedy(plain.load(tiny_folder(family)), "7 is")[1].amax(-1).tolist()
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
