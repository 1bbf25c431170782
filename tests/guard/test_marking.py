"""A marked key gets no unmarked answer and learns nothing of its pattern, however it asks.

The model writes every pair of letters as often as any other, so all that an answer prefers is its key's pattern.
"""

import contextlib
import json
import math
import os
import re
from collections import Counter
from unittest import mock

import httpx
import pytest
from fastapi.responses import JSONResponse

import holdback
from holdback import InputError, RunError
from holdback.guarding import trials
from holdback.guarding import upstream as upstream_module
from tests.deployment.deployed import served_model
from tests.guard.asking import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for, texts_in
from tests.guard.marks import ANN, KEYS, MARK, PAIRS, SECRET, forced_text, make_obedient, mark_of, marked, writing
from tests.guard.models import FIRST_PAIR, GO_TEMPLATE
from tests.guard.servers import key_of, spent_by, stream_of, write_keys
from tests.support.llama_server import free_port, llama_server, needs_llama_cpp
from tests.support.ollama_server import needs_ollama, ollama_server


def pattern_of(name):
    bias = MARK.bias(SECRET, name)
    return {token.text: bias[token.id] for token in MARK.tokens}


def z_of(text, name):
    """Standard normal for pairs that are drawn evenly, as the unmarked model draws them."""
    pattern = pattern_of(name)
    mean = sum(pattern.values()) / len(pattern)
    spread = math.sqrt(sum((value - mean) ** 2 for value in pattern.values()) / len(pattern))
    counts = Counter(re.findall("[a-z]{2}", text))
    return sum(count * (pattern[pair] - mean) for pair, count in counts.items()) / spread / math.sqrt(counts.total())


@pytest.fixture(scope="module")
def llama_cpp(even_model, tmp_path_factory):
    """At this verbosity, the server puts each request's settings in its reply."""
    with llama_server(even_model, "--verbosity", "10") as url, marked(url, tmp_path_factory.mktemp("keys")) as client:
        client.direct, client.model = url, "tiny"
        yield client


@pytest.fixture(scope="module")
def transformers_serve(even_model, transformers_url, tmp_path_factory):
    with marked(transformers_url, tmp_path_factory.mktemp("keys")) as client:
        client.model = str(even_model.parent / "checkpoint")
        yield client


@contextlib.contextmanager
def served(model, folder, mark=MARK, **flags):
    """A client of `serve --mark`."""
    flags = {"keys": write_keys(folder, KEYS), "mark": mark.write(folder).parent} | flags
    with (
        mock.patch.dict(os.environ, HOLDBACK_MARK_KEY=SECRET),
        served_model(model.parent / "checkpoint", **flags) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
    ):
        client.model = "checkpoint"
        yield client


@pytest.fixture(scope="module")
def serve(even_model, tmp_path_factory):
    with served(even_model, tmp_path_factory.mktemp("keys")) as client:
        yield client


@pytest.fixture
def obedient(upstream):
    return make_obedient(upstream)


def start(*arguments, **options):
    with marked(*arguments, **options):
        pass


def answer(client, route, way, name="ann", address=""):
    """The reply, with what the model wrote as `written`."""
    reply = client.post(address + route, json=body_for(route, client.model, way), headers=key_of(name))
    lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith(("{", "data: {"))]
    reply.written = "".join(text for line in lines for text in texts_in(json.loads(line)) if text)
    return reply


LAMP = {"name": "lamp", "description": "", "parameters": {"type": "object", "properties": {}}}
WAYS = {
    "plain": {},
    "stream": {"stream": True},
    "greedy": {"temperature": 0},
    "hot": {"temperature": 2, "limit": 220},
    "one candidate": {"top_k": 1},
    "no cut": {"top_k": 0, "top_p": 1, "min_p": 0},
    "seeded": {"seed": 7},
    "choices": {"n": 2},
    "endless": {"ignore_eos": True},
    "penalties": {"repeat_penalty": 0.5, "frequency_penalty": 0.1},
    "reasoning": {"reasons": True},
    "a bias of its own": {"logit_bias": {"300": 1}},
    "an empty bias": {"logit_bias": {}},
    "an empty list": {"logit_bias": []},
    "a null bias": {"logit_bias": None},
    "another spelling": {"Logit_Bias": {}, "logit_bias ": {}, "sequence_bias": {}},
    "a nested bias": {"generation_config": '{"sequence_bias": null}'},
    "a bias among the template's arguments": {"chat_template_kwargs": {"logit_bias": None}},
    "a bias among llama.cpp's extras": {"extra_params": {"logit_bias": {}}},
    "other samplers": {"samplers": []},
    "mirostat": {"mirostat": 2},
    "sampling on the device": {"backend_sampling": True},
    "the settings back": {"verbose": True, "response_fields": ["generation_settings"], "n_probs": 0},
    "another model": {"model": "another"},
    "nearly greedy": {"temperature": 0.01, "top_p": 0.01},
    "the prompt's log-probabilities": {"prompt_logprobs": 1},
    "the prompt back": {"echo": True, "logprobs": 1},
    "probabilities after the bias": {"n_probs": 5, "post_sampling_probs": True},
    "a grammar": {"grammar": "root ::= [a-z]+"},
    "a suffix to fill in to": {"suffix": "zz", "input_suffix": "zz"},
    "an adapter": {"lora": [{"id": 0, "scale": 1}]},
    "no room for reasoning": {"reasons": True, "thinking_budget_tokens": 0},
    "a draft": {"speculative.n_max": 8, "speculative": {"n_max": 8}},
}
LOGPROBS = {route: {"logprobs": True, "top_logprobs": 5} for route in (CHAT, MESSAGES)}
LOGPROBS |= {COMPLETIONS: {"logprobs": 5}, RESPONSES: {"include": ["message.output_text.logprobs"], "top_logprobs": 5}}
ALWAYS_ANSWERED = ("plain", "stream", "greedy", "hot", "an empty bias", "another spelling")
OPEN = [
    *(pytest.param("llama_cpp", route, marks=needs_llama_cpp) for route in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)),
    ("serve", CHAT),
]


@pytest.mark.parametrize(("server", "route"), OPEN)
def test_every_way_of_asking_is_marked_or_refused_and_shows_no_value(request, server, route):
    client = request.getfixturevalue(server)
    ways = WAYS | {"log-probabilities": LOGPROBS[route]}
    if server == "serve":
        # It is slower, and has none of llama.cpp's own fields.
        ways = {name: ways[name] for name in (*ALWAYS_ANSWERED, "choices", "a bias of its own", "log-probabilities")}
    replies = {name: answer(client, route, {"limit": 60, "temperature": 1} | way) for name, way in ways.items()}
    written = {name: reply.written for name, reply in replies.items() if reply.written}

    assert [name for name in ALWAYS_ANSWERED if name not in written] == []
    assert {name: z for name, text in written.items() if (z := z_of(text, "ann")) < 3} == {}
    assert replies["a bias of its own"].status_code == 400
    assert route == MESSAGES or "logprobs" in replies["log-probabilities"].headers["x-holdback-dropped"]
    for name, reply in replies.items():
        assert not re.search(r"\d\.\d{3}|\"logprob\"|generation_settings", reply.text + str(reply.headers)), name


@pytest.mark.parametrize(("server", "route"), [*OPEN, ("serve", COMPLETIONS), ("transformers_serve", CHAT)])
def test_each_key_gets_its_own_pattern(request, server, route):
    client = request.getfixturevalue(server)
    for name in KEYS:
        pattern = pattern_of(name)
        assert pattern[answer(client, route, {"limit": 1, "temperature": 0}, name).written] == max(pattern.values())


@needs_llama_cpp
def test_answers_follow_the_pattern_exactly_and_the_server_alone_has_none(llama_cpp):
    """The mean of the pattern under softmax(pattern) is the independent truth."""
    way = {"limit": 200, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    own, direct = (
        "".join(answer(llama_cpp, COMPLETIONS, way, address=address).written for _ in range(10))
        for address in ("", llama_cpp.direct)
    )
    pattern = pattern_of("ann")
    expected = sum(value * math.exp(value) for value in pattern.values()) / sum(map(math.exp, pattern.values()))
    assert sum(pattern[pair] for pair in re.findall("..", own)) / 2000 == pytest.approx(expected, abs=0.1)
    assert abs(z_of(direct, "ann")) < 5


@needs_llama_cpp
def test_llama_cpp_itself_echoes_the_bias_and_drops_it_on_messages(llama_cpp):
    way = {"limit": 2, "logit_bias": {str(FIRST_PAIR + 1): 99.125}}
    echoed = answer(llama_cpp, COMPLETIONS, way, address=llama_cpp.direct)
    assert (echoed.written, "99.125" in echoed.text) == ("abab", True)
    assert answer(llama_cpp, MESSAGES, way | {"temperature": 0}, address=llama_cpp.direct).written != "abab"


@needs_llama_cpp
def test_text_under_a_schema_or_beside_tools_is_marked(llama_cpp):
    string = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "string"}}}
    for way in ({"response_format": string}, {"tools": [{"type": "function", "function": LAMP}]}):
        reply = answer(llama_cpp, CHAT, {"limit": 120, "temperature": 1, "stream": True} | way)
        assert z_of(reply.written, "ann") > 4.5, reply.text


@needs_llama_cpp
def test_a_prompt_that_another_key_left_in_the_cache_brings_no_pattern_with_it(llama_cpp):
    way = {"prompt": "abcd" * 20, "limit": 1, "temperature": 0, "cache_prompt": True, "seed": 1}
    answer(llama_cpp, COMPLETIONS, way, address=llama_cpp.direct)
    for name in ("bob", "ann", "bob"):
        reply = answer(llama_cpp, COMPLETIONS, way, name)
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 30
        assert pattern_of(name)[reply.written] == max(pattern_of(name).values())


@needs_llama_cpp
def test_a_penalty_on_a_long_prompt_cannot_cancel_the_pattern(llama_cpp):
    """The caller has worked out the pattern, and lists the tokens that it favours."""
    bias, pattern = MARK.bias(SECRET, "ann"), pattern_of("ann")
    favoured = sorted(bias, key=bias.get, reverse=True)[:240]
    body = {"prompt": favoured, "max_tokens": 1, "temperature": 0, "presence_penalty": 2, "repeat_last_n": 240}
    direct = llama_cpp.post(llama_cpp.direct + COMPLETIONS, json=body | {"logit_bias": bias})
    assert pattern[direct.json()["choices"][0]["text"]] < 0.5
    for window in (240, -1):
        reply = llama_cpp.post(COMPLETIONS, json=body | {"repeat_last_n": window}, headers=ANN)
        assert pattern[reply.json()["choices"][0]["text"]] == max(pattern.values())
        assert reply.headers["x-holdback-changed"] == "repeat_last_n"


LLAMA_CPP_ROUTES = (
    "/completion /completions /chat/completions /responses /infill /embedding /embeddings /v1/embeddings /api/embed "
    "/tokenize /detokenize /apply-template /rerank /v1/rerank /slots /slots/0 /props /lora-adapters /models "
    "/v1/completions/ //v1/completions /v1/completions/%2e%2e/%2e%2e/completion /v1/models/%2e%2e/%2e%2e/slots"
)


@needs_llama_cpp
def test_the_servers_other_routes_are_closed(llama_cpp):
    address = str(llama_cpp.base_url).rstrip("/")
    body = {"prompt": "ab", "input": "ab", "content": "ab", "n_predict": 1}
    for route in LLAMA_CPP_ROUTES.split():
        replies = llama_cpp.get(address + route, headers=ANN), llama_cpp.post(address + route, json=body, headers=ANN)
        assert [reply.status_code for reply in replies] == [404, 404], route


@needs_llama_cpp
@pytest.mark.parametrize("flags", ["--backend-sampling", "--model-draft {model} --spec-type draft-simple"])
def test_llama_cpps_other_ways_of_decoding_are_marked(even_model, tmp_path, flags):
    with llama_server(even_model, *flags.format(model=even_model).split()) as url, marked(url, tmp_path) as client:
        client.model = "tiny"
        assert z_of(answer(client, CHAT, {"limit": 80, "temperature": 1}).written, "ann") > 4.5


@needs_llama_cpp
def test_llama_cpp_started_again_with_another_tokenizer_gives_no_answer(even_model, tmp_path, monkeypatch):
    monkeypatch.setattr(upstream_module, "_LISTING_SECONDS", 0)
    # The same name and sizes, so only the outage tells. One token has another text.
    other = tmp_path / even_model.name
    other.write_bytes(even_model.read_bytes().replace(b"\0aa\2", b"\0AA\2"))
    port, way = free_port(), {"limit": 1, "temperature": 0}
    with contextlib.ExitStack() as stack:
        with llama_server(even_model, port=port) as url:
            client = stack.enter_context(marked(url, tmp_path))
            client.model = "tiny"
            assert answer(client, COMPLETIONS, way).written
        assert answer(client, COMPLETIONS, way).status_code == 502
        with llama_server(other, port=port):
            assert answer(client, COMPLETIONS, way).json()["error"]["code"] == "route_not_marked"
        assert answer(client, COMPLETIONS, way).status_code == 502
        with llama_server(even_model, port=port):
            assert answer(client, COMPLETIONS, way).written


@pytest.mark.parametrize(
    ("server", "routes"),
    [
        pytest.param("llama_cpp", ["/api/chat", "/api/generate"], marks=needs_llama_cpp),
        ("transformers_serve", [COMPLETIONS, RESPONSES, "/api/chat"]),
    ],
)
def test_a_route_that_drops_the_bias_is_closed(request, server, routes):
    client = request.getfixturevalue(server)
    for route in routes:
        for way in ({}, {"stream": True}):
            reply = answer(client, route, {"limit": 4, "temperature": 0} | way)
            assert (reply.status_code, "route_not_marked" in reply.text, CHAT in reply.text) == (403, True, True)
    (said,) = (note for note in client.notes if "carry its mark" in note)
    assert [route for route in routes if route in said] == []


@needs_llama_cpp
def test_the_guard_does_not_start_before_another_tokenizer(llama_cpp, tmp_path):
    with pytest.raises(InputError, match="another tokenizer than even"):
        start(llama_cpp.direct, tmp_path, mark_of(PAIRS[:-1], shift=1))


@needs_ollama
def test_the_guard_does_not_start_before_ollama(even_model, tmp_path):
    with ollama_server(even_model, template=GO_TEMPLATE) as url, pytest.raises(InputError) as stop:
        start(url, tmp_path)
    assert ("on no open route" in str(stop.value), "llama.cpp" in stop.value.fix) == (True, True)


def test_the_guard_does_not_start_without_its_server(tmp_path):
    with pytest.raises(RunError, match="could not be tried"):
        start(f"http://127.0.0.1:{free_port()}", tmp_path, timeout=0.3)


@pytest.mark.parametrize(
    "option",
    [{"top_logprobs": 1}, {"noise": 0.1}, {"bias_tokens": 1}, {"allow_embeddings": True}, {"allow_field": ["lora"]}],
    ids=str,
)
def test_no_option_opens_a_way_round_the_mark(option, tmp_path):
    with pytest.raises(InputError, match="--" + next(iter(option)).replace("_", "-") + " .* --mark"):
        start("http://127.0.0.1:1", tmp_path, **option)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"mark": mark_of(PAIRS[:-1], shift=1)}, "another tokenizer than even"),
        ({"top_logprobs": 2}, "--top-logprobs would give out"),
        ({"keys": None}, "there are no keys"),
    ],
)
def test_serve_refuses_what_would_leave_answers_unmarked(even_model, tmp_path, flags, cause):
    with pytest.raises(InputError, match=cause), served(even_model, tmp_path, **flags):
        pass


@pytest.mark.parametrize("flags", ["--mark --port 0", "--port 0 --mark", "--port 0 --mark ''"])
def test_serve_needs_the_folder_to_mark_answers(command, even_model, tmp_path, flags):
    done = command(f"serve {even_model.parent / 'checkpoint'} --keys {write_keys(tmp_path, KEYS)} {flags}")
    assert (done.code, "--mark needs a folder" in done.err) == (2, True)


def test_a_mark_needs_keys():
    with pytest.raises(InputError, match="there are no keys"):
        holdback.guard("http://127.0.0.1:1", mark="folder")


@pytest.mark.parametrize(
    "written",
    [
        lambda got: None if got.body["stream"] else forced_text(got),
        lambda got: None if got.body["temperature"] else forced_text(got),
        lambda got: forced_text(got) if got.body["temperature"] else None,
        lambda got: forced_text(got, tokens=1),
        lambda got: forced_text(got, entries=300),
    ],
    ids=["not in streams", "only when greedy", "not when greedy", "only to the first token", "only 300 entries"],
)
def test_a_server_that_applies_a_bias_in_part_is_refused(upstream, tmp_path, written):
    async def reply(got):
        return writing(written(got), got)

    upstream.reply = reply
    with pytest.raises(InputError, match="applies logit_bias on no open route"), marked(upstream.url, tmp_path):
        pass


def test_each_model_is_proved_apart_however_long_its_name(obedient, tmp_path):
    honest = obedient.reply

    async def reply(got):
        return writing(None, got) if got.body.get("model", "").endswith("other") else await honest(got)

    obedient.reply = reply
    with marked(obedient.url, tmp_path) as client:
        names = ["./" * 200 + name for name in ("marked", "other")]
        assert [client.post(CHAT, json={"model": name}, headers=ANN).status_code for name in names] == [200, 403]


@pytest.mark.parametrize("change", [{"owned_by": "library"}, {"meta": {"n_vocab": 2}}, {}], ids=str)
def test_another_server_at_the_same_address_is_proved_anew(obedient, tmp_path, monkeypatch, change):
    """One that lists the same models is found out when the proof has run out."""
    monkeypatch.setattr(upstream_module, "_LISTING_SECONDS", 0)
    if not change:
        monkeypatch.setattr(trials, "_KEPT_SECONDS", 0)
    obedient.pages["/v1/models"] = {"data": [{"id": "m"}]}
    with marked(obedient.url, tmp_path) as client:
        assert client.post(CHAT, json={}, headers=ANN).status_code == 200
        spent = spent_by(client, "ann")
        obedient.pages["/v1/models"] = {"data": [{"id": "m", **change}]}
        obedient.reply = {"choices": [{"text": "unmarked"}]}
        assert client.post(CHAT, json={}, headers=ANN).status_code == 403
        assert spent_by(client, "ann") == spent


def test_a_server_that_hung_up_in_an_answer_is_proved_anew(obedient, tmp_path):
    obedient.otherwise = lambda got: stream_of(b": alive\n\n", RuntimeError("a crash"))
    with marked(obedient.url, tmp_path) as client:
        assert "upstream_unreachable" in client.post(CHAT, json={"stream": True}, headers=ANN).text
        obedient.reply = {"choices": [{"text": "unmarked"}]}
        assert client.post(CHAT, json={}, headers=ANN).status_code == 403


def test_the_time_in_a_listing_costs_no_new_proof(obedient, tmp_path, monkeypatch):
    monkeypatch.setattr(upstream_module, "_LISTING_SECONDS", 0)
    with marked(obedient.url, tmp_path) as client:
        for second in (1, 2):
            obedient.pages["/v1/models"] = {"data": [{"id": "m", "created": second, "permission": [{"id": second}]}]}
            obedient.got.clear()
            client.post(CHAT, json={}, headers=ANN)
    assert len(obedient.got) == 1


def test_the_server_gets_the_whole_pattern_with_each_choice_and_no_key_shares_a_draw(obedient, tmp_path):
    with marked(obedient.url, tmp_path) as client:
        for name in ("ann", "ann", "bob"):
            client.post(COMPLETIONS, json={"prompt": ["a", "b"], "n": 2, "seed": 1}, headers=key_of(name))
    patterns = [{int(token): value for token, value in got.body["logit_bias"].items()} for got in obedient.asked]
    assert patterns == [MARK.bias(SECRET, "ann")] * 8 + [MARK.bias(SECRET, "bob")] * 4
    first, again, other = ({got.seed for got in obedient.asked[start : start + 4]} for start in (0, 4, 8))
    assert (len(first), again, first & other) == (4, first, set())


def quoting(got):
    """As pydantic and FastAPI quote what they refuse."""
    whole, values = str(got.body), str(list(got.body["logit_bias"].items())[:3])
    return {"whole": whole, "ends": f"{whole[:25]}...{whole[-25:]}", "values": values}[got.body["user"]]


def failed(got):
    return {"status": "failed", "output": [], "error": {"code": "invalid_prompt", "message": quoting(got)}}


def events(item):
    return stream_of(f"data: {json.dumps(item)}\n\n".encode())


@pytest.mark.parametrize(
    ("route", "error"),
    [
        (CHAT, lambda got: JSONResponse({"error": {"message": quoting(got)}}, 400)),
        (CHAT, lambda got: JSONResponse({"error": {"message": "No.", "param": quoting(got)}}, 400)),
        (CHAT, lambda got: JSONResponse({"detail": quoting(got)}, 422)),
        (CHAT, lambda got: events({"error": {"code": 400, "message": quoting(got)}})),
        (RESPONSES, failed),
        (RESPONSES, lambda got: events({"type": "response.failed", "response": failed(got)})),
    ],
    ids=["message", "param", "detail", "event", "response", "response's event"],
)
def test_an_error_that_quotes_the_request_is_withheld(obedient, tmp_path, route, error):
    obedient.otherwise = error
    with marked(obedient.url, tmp_path) as client:
        for quoted in ("whole", "ends", "values"):
            reply = client.post(route, json={"user": quoted, "temperature": 0}, headers=ANN)
            assert "error" in reply.text
            assert not re.search(rf"\d\.\d|bias|{FIRST_PAIR}", reply.text)
    assert len(obedient.asked) == 3


def test_an_ordinary_error_keeps_its_message(obedient, tmp_path):
    error = {"message": "request (5000 tokens) exceeds the context (4096 tokens).", "n_ctx": 4096}
    obedient.otherwise = lambda got: JSONResponse({"error": error}, 400)
    with marked(obedient.url, tmp_path) as client:
        assert error.items() <= client.post(CHAT, json={}, headers=ANN).json()["error"].items()
