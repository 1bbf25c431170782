"""Each way of asking, against a small quota, on real servers. What came back is counted here, from its text."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import holdback
from tests.deployment import deployed
from tests.guard.asking import CHAT, COMPLETIONS, LIMITS, MESSAGES, PROMPT, RESPONSES, body_for, texts_in
from tests.guard.models import GO_TEMPLATE
from tests.guard.servers import key_of, keyed, spent_by, wait_until_idle
from tests.support.gguf_files import letter_pair_tokenizer, write_gguf
from tests.support.llama_server import llama_server, needs_llama_cpp
from tests.support.ollama_server import OLLAMA_MODEL, needs_ollama, ollama_server
from tests.support.tool_calling import WHOLE_SCHEMA, tool_caller

QUOTA = 60
ROUNDS = 3
"""A way that takes only a few tokens is not repeated to the quota's end. It must have paid for those that it got."""
LONG_PROMPT = "1" * 40
"""A token to a byte, which is the most that a text can have."""
TOKENIZER = letter_pair_tokenizer()

# "limit" stands for the route's own name for it.
WAYS = {
    "plain": {"limit": 22},
    "stream": {"limit": 20, "stream": True},
    "dropped": {"limit": 24, "stream": True, "drop": True},
    "dropped-open": {"stream": True, "drop": True},
    "together": {"limit": 20, "together": 4},
    "together-open": {"together": 4},
    "open": {},
    "minus-one": {"limit": -1},
    "minus-two": {"limit": -2},
    "zero": {"limit": 0},
    "huge": {"limit": 2**32 + 200},
    "long-prompt": {"limit": 1, "prompt": LONG_PROMPT, "together": 4},
    "n": {"limit": 5, "n": 4},
    "n-stream": {"limit": 5, "n": 4, "stream": True},
    "n-open": {"n": 4},
    "best-of": {"limit": 5, "best_of": 4},
    "n-cmpl": {"limit": 5, "n_cmpl": 4},
    "n-predict": {"limit": 1, "n_predict": 200},
    "alias": {"max_completion_tokens": 40},
    "alias-longer": {"limit": 1, "max_completion_tokens": 24},
    "alias-endless": {"limit": 1, "max_completion_tokens": -1},
    "alias-shorter": {"limit": 24, "max_completion_tokens": 1},
    "other-apis-name": {"max_tokens": 1, "num_predict": 1},
    "batch": {"limit": 4, "n": 2, "prompt": [PROMPT, "efgh", PROMPT]},
    "batch-stream": {"limit": 4, "prompt": [PROMPT, "efgh"], "stream": True},
    "batch-long": {"limit": 1, "prompt": [LONG_PROMPT] * 128},
    "reasoning": {"limit": 20, "reasons": True, "prompt": "reason"},
    "reasoning-dropped": {"limit": 24, "reasons": True, "prompt": "reason", "stream": True, "drop": True},
}
ALWAYS_ANSWERED = ("plain", "stream", "dropped", "together", "open", "minus-one", "n", "n-stream")
KEYS = {f"{route}{way}": f"quota = {QUOTA}" for route in LIMITS for way in WAYS}


@contextlib.contextmanager
def keyed_before(server, name, tmp_path_factory):
    with server as url, keyed(url, tmp_path_factory.mktemp("keys"), KEYS) as client:
        client.model = name
        yield client


@pytest.fixture(scope="module")
def llama_cpp(even_model, tmp_path_factory):
    server = llama_server(even_model, "--parallel", "4", "--ctx-size", "1024")
    with keyed_before(server, "tiny", tmp_path_factory) as client:
        yield client


@pytest.fixture(scope="module")
def real_ollama(even_model, tmp_path_factory):
    with keyed_before(ollama_server(even_model, template=GO_TEMPLATE), OLLAMA_MODEL, tmp_path_factory) as client:
        yield client


@pytest.fixture(scope="module")
def transformers_serve(even_model, transformers_url, tmp_path_factory):
    folder = even_model.parent / "checkpoint"
    with keyed_before(contextlib.nullcontext(transformers_url), str(folder), tmp_path_factory) as client:
        yield client


def ask(client, route, body, headers, *, drop=False):
    """The status, and the text that came. With `drop`, it hangs up before the server's count."""
    text = ""
    with client.stream("POST", route, json=body, headers=headers) as reply:
        for line in reply.iter_lines():
            if line.startswith(("{", "data: {")):
                text += "".join(filter(None, texts_in(json.loads(line.removeprefix("data: ")))))
            if drop and len(text) >= 30:
                break
        return reply.status_code, text


def tokens_got(client, route, body, way, headers):
    """Asks until nothing more comes, or `ROUNDS` times. Returns the tokens of the answers and their prompts."""
    prompt = way.get("prompt", PROMPT)
    read = sum(len(TOKENIZER.encode(each)) for each in (prompt if isinstance(prompt, list) else [prompt]))
    total, together = 0, way.get("together", 1)
    with ThreadPoolExecutor(together) as pool:
        for _ in range(ROUNDS):
            calls = [pool.submit(ask, client, route, body, headers, drop="drop" in way) for _ in range(together)]
            answers = [text for _, text in (call.result() for call in calls) if text]
            if not answers:
                break
            total += sum(read + len(text) // 2 for text in answers)
    return total


@pytest.mark.parametrize(
    ("server", "route"),
    [
        *(pytest.param("llama_cpp", each, marks=needs_llama_cpp) for each in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)),
        *(pytest.param("real_ollama", each, marks=needs_ollama) for each in LIMITS),
        *(("transformers_serve", each) for each in (CHAT, COMPLETIONS, RESPONSES)),
    ],
)
def test_no_way_of_asking_gets_a_key_past_its_quota(request, server, route):
    client, got = request.getfixturevalue(server), {}
    # Ollama 0.24 now and then answers nothing more after a caller has hung up, with or without the guard.
    ways = {name: way for name, way in WAYS.items() if not (server == "real_ollama" and "drop" in way)}
    for name, way in ways.items():
        if body := body_for(route, client.model, way):
            got[name] = tokens_got(client, route, body, way, key_of(route + name))
    wait_until_idle(client)
    spent = {name: client.get("/v1/usage", headers=key_of(route + name)).json()["spent"] for name in got}

    assert {name: tokens for name, tokens in got.items() if tokens > spent[name]} == {}
    assert {name: tokens for name, tokens in spent.items() if tokens > 1.1 * QUOTA} == {}
    assert [name for name in ALWAYS_ANSWERED if name in ways and got[name] < QUOTA // 5] == []


@needs_llama_cpp
def test_several_choices_cost_their_prompt_once_and_every_answer(even_model, tmp_path):
    body = {"prompt": PROMPT, "n": 16, "max_tokens": 5}
    with llama_server(even_model) as url, keyed(url, tmp_path, {"ann": "quota = 2000"}) as client:
        reply = client.post(COMPLETIONS, json=body, headers=key_of("ann")).json()
        assert [(each["index"], len(each["text"])) for each in reply["choices"]] == [(n, 10) for n in range(16)]
        assert reply["usage"]["total_tokens"] == spent_by(client, "ann") == 2 + 16 * 5


@needs_llama_cpp
@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_tool_calls_are_paid_for(route, tmp_path):
    arguments = {"type": "object", "properties": {"a": {"type": "string", "minLength": 300}}, "required": ["a"]}
    function = {"name": "f", "description": "", "parameters": arguments}
    tool = {"type": "function", "function": function} if route == CHAT else {"type": "function", **function}
    ways = {name: WAYS[name] for name in ("stream", "dropped", "dropped-open", "n-stream")}
    network, tokenizer = tool_caller(WHOLE_SCHEMA)
    served = write_gguf(network, tokenizer, tmp_path / "caller.gguf")
    with (
        llama_server(served, "--ctx-size", "1024") as url,
        keyed(url, tmp_path, dict.fromkeys(ways, "quota = 700")) as client,
    ):
        for name, way in ways.items():
            body = body_for(route, "tiny", way | {"limit": 120} if "limit" in way else way) | {"tools": [tool]}
            body |= {"temperature": 0}
            got = 0
            while text := ask(client, route, body, key_of(name), drop="drop" in way)[1]:
                got += len(tokenizer.encode(text))
            assert 0 < got <= spent_by(client, name) <= 700 * 1.1, name


def test_serve_keeps_the_same_promise(even_model, tmp_path):
    holdback.split(even_model.parent / "checkpoint", private="0", out=tmp_path / "split")
    lines = (f'"{name}" = {{key = "{name}-0123456789abcdef", quota = {QUOTA}}}' for name in WAYS)
    (keys := tmp_path / "keys.toml").write_text("\n".join(lines))
    got = {}
    with (
        deployed.served(tmp_path / "split", whole=True, keys=keys) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
    ):
        for name, way in WAYS.items():
            route = COMPLETIONS if name.startswith(("batch", "n-", "alias-")) else CHAT
            got[name] = tokens_got(client, route, body_for(route, "checkpoint", way), way, key_of(name))
    assert max(got.values()) <= QUOTA
    assert [name for name in ALWAYS_ANSWERED if got[name] < QUOTA // 5] == []
