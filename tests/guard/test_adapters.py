"""An adapter belongs to the keys that list it."""

import pytest
import torch
from fastapi.responses import JSONResponse

from tests.guard.marks import PAIRS, SECRET, mark_of, marked
from tests.guard.models import FIRST_PAIR, GO_TEMPLATE, write_adapter
from tests.guard.servers import key_of, keyed, write_keys
from tests.support.gguf_files import tiny_llama, write_gguf
from tests.support.llama_server import llama_server, needs_llama_cpp
from tests.support.ollama_server import OLLAMA_MODEL, needs_ollama, ollama_server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEYS = {
    "ann": 'quota = 1_000_000, adapters = ["acme"]',
    "bob": 'quota = 1_000_000, adapters = ["globex"]',
    "eve": "quota = 1_000_000",
}
ANN = key_of("ann")
GREEDY = {"messages": [{"role": "user", "content": "hello " * 12}], "temperature": 0, "max_tokens": 12}


def listed(client, name, route="/v1/models"):
    reply = client.get(route, headers=key_of(name)).json()
    return sorted(each.get("id") or each["name"] for each in reply.get("data", reply.get("models")))


@pytest.fixture(params=["vllm", "sglang"])
def listing_server(request, upstream, tmp_path):
    """No key lists `former`, whose customer has left."""
    parents = {"org/base": None, "acme": "org/base", "globex": "org/base", "former": "org/base"}
    models = [{"id": name, "parent": parent, "owned_by": request.param} for name, parent in parents.items()]
    upstream.pages["/v1/models"] = {"data": models}
    with keyed(upstream.url, tmp_path, KEYS, allow_embeddings=True, allow_field=["adapter_id"]) as client:
        yield client


def test_a_key_sees_and_calls_its_own_adapter(listing_server, upstream):
    assert [listed(listing_server, name) for name in ("ann", "eve")] == [["acme", "org/base"], ["org/base"]]
    statuses = [listing_server.get(f"/v1/models/{name}", headers=ANN).status_code for name in ("acme", "globex")]
    assert statuses == [200, 404]
    for naming in ({"model": "acme"}, {"model": "org/base"}, {"model": "org/base:acme"}, {"lora_path": "acme"}):
        assert listing_server.post(CHAT, json=naming, headers=ANN).status_code == 200
        assert upstream.got[-1].body == naming


def test_no_spelling_on_any_route_reaches_anothers_adapter(listing_server, upstream):
    names = ["globex", "former", "org/base:globex", "x: globex ", "acme:globex", "org/base:unlisted", "/loras/globex"]
    routes = [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/v1/embeddings"]
    asked = [(route, {"model": name}) for route in (*routes, "/api/chat", "/api/show") for name in names]
    asked += [(CHAT, {"model": "acme", field: name}) for field in ("lora_path", "adapter_id") for name in names]
    asked += [("/api/show", {"name": "globex"}), (CHAT, {"adapter_id": ["globex"]})]
    assert {listing_server.post(route, json=body, headers=ANN).status_code for route, body in asked} == {404}
    assert not upstream.got
    known, unknown = (listing_server.post(CHAT, json={"model": name}, headers=ANN) for name in ("globex", "nobody"))
    assert known.json() == unknown.json()


def test_the_servers_errors_name_no_other_adapter(listing_server, upstream):
    upstream.reply = JSONResponse({"message": "acme was never loaded. All loaded adapters: globex, former"}, 400)
    reply = listing_server.post(CHAT, json={"lora_path": "acme"}, headers=ANN)
    assert (reply.status_code, "globex" in reply.text) == (400, False)


def test_nothing_is_sampled_while_llama_cpps_adapters_are_unknown(upstream, tmp_path):
    upstream.pages = {"/v1/models": {"data": [{"id": "m", "owned_by": "llamacpp"}]}, "/lora-adapters": {}}
    with keyed(upstream.url, tmp_path, KEYS) as client:
        assert (client.post(CHAT, json={}, headers=ANN).status_code, upstream.got) == (502, [])


@pytest.mark.parametrize("server", ["llamacpp", "vllm", "library"])
def test_deleting_the_last_table_with_an_adapter_gives_it_to_nobody(upstream, tmp_path, server):
    upstream.pages["/v1/models"] = {"data": [{"id": name, "owned_by": server} for name in ("m", "acme")]}
    if server == "llamacpp":
        upstream.pages["/lora-adapters"] = [{"id": 0, "path": "loras/acme.gguf", "scale": 1}]
    only_eve = {"eve": KEYS["eve"]}

    def assert_closed(client):
        assert client.post(CHAT, json={"model": "acme"}, headers=key_of("eve")).status_code == 404
        assert listed(client, "eve") == ["m"]
        assert client.post(CHAT, json={"model": "m"}, headers=key_of("eve")).status_code == 200
        assert upstream.got[-1].body.get("lora") == ([{"id": 0, "scale": 0}] if server == "llamacpp" else None)

    with keyed(upstream.url, tmp_path, only_eve) as client:
        keys = write_keys(tmp_path, only_eve | {"ann": KEYS["ann"]})
        assert client.post(CHAT, json={"model": "acme"}, headers=ANN).status_code == 200
        write_keys(tmp_path, only_eve)
        assert_closed(client)
    with keyed(upstream.url, tmp_path, only_eve) as restarted:
        assert_closed(restarted)

    # An admitted adapter is known by its folder, even to a guard that never saw its table.
    (tmp_path / f"{keys.name}.adapters" / "acme").mkdir(parents=True)
    with keyed(upstream.url, tmp_path, only_eve, usage=str(tmp_path / "new.usage")) as elsewhere:
        assert_closed(elsewhere)


def test_a_key_keeps_an_adapter_that_is_renamed_and_loses_one_that_is_taken_away(upstream, tmp_path):
    upstream.pages["/lora-adapters"] = [{"id": 0, "path": "loras/acme.gguf", "scale": 1}]
    with keyed(upstream.url, tmp_path, {"ann": 'adapters = ["acme.gguf", "Acme", "old"]'}) as client:
        write_keys(tmp_path, {"ann": 'adapters = ["acme"]'})
        assert client.post(CHAT, json={"model": "old"}, headers=ANN).status_code == 404
        assert client.post(CHAT, json={"model": "acme:latest"}, headers=ANN).status_code == 200
        assert upstream.got[-1].body["lora"] == [{"id": 0, "scale": 1}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    network, tokenizer = tiny_llama()
    with torch.no_grad():
        # No likeliest token is then a stray byte.
        network.lm_head.weight[:FIRST_PAIR] = 0
    return write_gguf(network, tokenizer, tmp_path_factory.mktemp("adapted") / "tiny.gguf")


@needs_llama_cpp
def test_llama_cpp_applies_a_keys_own_adapters_and_no_others(model, tmp_path):
    (tmp_path / "globex").mkdir()
    files = [write_adapter(tmp_path / name, seed) for seed, name in enumerate(["acme.gguf", "globex/lora.gguf"])]
    with (
        llama_server(model, "--lora", ",".join(map(str, files)), "--cache-ram", "16") as url,
        keyed(url, tmp_path, KEYS, allow_field=["lora"]) as client,
    ):

        def text(address, route=CHAT, headers=None, **more):
            body = {"input": GREEDY["messages"], "temperature": 0, "max_output_tokens": 12}
            reply = client.post(address + route, json=(GREEDY if route == CHAT else body) | more, headers=headers)
            if not reply.is_success:
                return reply.status_code
            answer = reply.json()
            return (
                answer["choices"][0]["message"]["content"]
                if route == CHAT
                else answer["output"][0]["content"][0]["text"]
            )

        def alone(*scales):
            return text(url, cache_prompt=False, lora=[{"id": n, "scale": scale} for n, scale in enumerate(scales)])

        truth = {"ann": alone(1, 0), "bob": alone(0, 1), "eve": alone(0, 0)}
        assert len({*truth.values(), text(url, cache_prompt=False)}) == 4

        for route in (CHAT, "/v1/responses"):
            assert {name: text("", route, key_of(name)) for name in truth} == truth
        assert [text("", headers=ANN, model=name) for name in ("acme", "any", "globex")] == [truth["ann"]] * 2 + [404]
        assert text("", headers=ANN, lora=[]) == truth["eve"]
        assert text("", headers=ANN, lora=[{"id": 1, "scale": 1}]) == 404
        assert client.post("/v1/messages", json=GREEDY, headers=ANN).json()["error"]["code"] == "adapter_not_selectable"
        assert [listed(client, name) for name in truth] == [
            ["acme", "tiny.gguf"],
            ["globex", "tiny.gguf"],
            ["tiny.gguf"],
        ]

        # Another prompt moves bob's out of the slot into the server's cache, where eve's would find it.
        text("", headers=key_of("bob"))
        text(
            "",
            headers=key_of("eve"),
            messages=[{"role": "assistant", "content": "x"}, {"role": "user", "content": "y"}],
        )
        assert text("", headers=key_of("eve"), cache_prompt=True) == truth["eve"]


@needs_llama_cpp
def test_a_marked_key_gets_its_own_adapter_and_pattern_on_messages_too(model, tmp_path):
    files = [write_adapter(tmp_path / name, seed) for seed, name in enumerate(["acme.gguf", "globex.gguf"])]
    mark = mark_of(PAIRS)
    with llama_server(model, "--lora", ",".join(map(str, files))) as url, marked(url, tmp_path, mark, KEYS) as client:

        def alone(scales, bias):
            lora = [{"id": number, "scale": scale} for number, scale in enumerate(scales)]
            reply = client.post(url + CHAT, json=GREEDY | {"lora": lora, "logit_bias": bias, "cache_prompt": False})
            return reply.json()["choices"][0]["message"]["content"]

        for name, scales, other in (("ann", (1, 0), "globex"), ("bob", (0, 1), "acme")):
            bias = mark.bias(SECRET, name)
            truth = alone(scales, bias)
            assert truth not in (alone(scales, {}), alone((1, 1), bias), alone((0, 0), bias))
            own, foreign = (
                client.post("/v1/messages", json=GREEDY | naming, headers=key_of(name))
                for naming in ({}, {"model": other})
            )
            assert (own.json()["content"][0]["text"], foreign.status_code) == (truth, 404)
            assert other not in listed(client, name)


@needs_llama_cpp
def test_no_key_gets_embeddings_that_anothers_adapter_made(model, tmp_path):
    flags = ("--lora", str(write_adapter(tmp_path / "acme.gguf", 0)), "--embeddings", "--pooling", "mean")
    with llama_server(model, *flags) as url, keyed(url, tmp_path, KEYS, allow_embeddings=True) as client:
        applied, switched_off = (
            client.post(url + "/v1/embeddings", json={"input": "hello", "lora": [{"id": 0, "scale": scale}]}).json()
            for scale in (1, 0)
        )
        assert applied["data"] == switched_off["data"]
        for name in KEYS:
            reply = client.post("/v1/embeddings", json={"input": "hello"}, headers=key_of(name))
            assert (reply.status_code, reply.json()["error"]["code"]) == (403, "adapter_not_selectable")


@needs_ollama
def test_ollamas_many_spellings_of_a_model_reach_only_its_key(model, tmp_path):
    spellings = ["globex", "GLOBEX:latest", "library/globex", "registry.ollama.ai/library/Globex:latest"]
    spellings += ["https://registry.ollama.ai/library/globex", "globex:local", "globex:latest:local"]
    with ollama_server(model, template=GO_TEMPLATE) as url, keyed(url, tmp_path, KEYS) as client:
        for name in ("acme", "globex"):
            client.post(url + "/api/copy", json={"source": OLLAMA_MODEL, "destination": name}).raise_for_status()

        def statuses(address, name):
            return [
                client.post(address + "/api/show", json={"model": each}, headers=key_of(name)).status_code
                for each in spellings
            ]

        assert statuses(url, "ann")[:4] == statuses("", "bob")[:4] == [200] * 4
        assert set(statuses("", "ann")) == {404}
        known, unknown = (
            client.post(CHAT, json=GREEDY | {"model": name}, headers=ANN) for name in ("globex", "nobody")
        )
        assert known.json() == unknown.json()

        assert client.post(CHAT, json=GREEDY | {"model": "globex"}, headers=key_of("bob")).is_success
        for route in ("/v1/models", "/api/tags"):
            assert listed(client, "ann", route) == ["acme:latest", OLLAMA_MODEL]
        assert [listed(client, name, "/api/ps") for name in ("ann", "bob")] == [[], ["globex:latest"]]
