"""The makers' own clients, through the guard, before a real llama.cpp, Ollama and vLLM."""

import contextlib
import functools
import json
import math

import anthropic
import httpx
import ollama
import openai
import pydantic
import pytest
import torch
import transformers

import holdback
from tests.guard.servers import commanded
from tests.support.gguf_files import letter_pair_tokenizer, tiny_llama, write_gguf
from tests.support.llama_server import guarded, llama_server, needs_llama_cpp
from tests.support.ollama_server import OLLAMA_MODEL, needs_ollama, ollama_server
from tests.support.vllm_server import needs_vllm, vllm_server

LAST_DRAW = 1260
"""A seed at which the first draw of a Mersenne Twister is above 0.999."""
HELLO = [{"role": "user", "content": "hello"}]
ASK = {"model": OLLAMA_MODEL, "messages": HELLO}
ARGUMENTS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
FUNCTION = {"name": "lamp", "description": "", "parameters": ARGUMENTS}
TOOLS = [{"type": "function", "function": FUNCTION}]
# Both servers work out how a tool call is written from the template.
JINJA = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
    'zz{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}yy'
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
GO_TEMPLATE = (
    "{{ range .Tools }}{{ .Function.Name }}\n{{ end }}{{ range .Messages }}{{ .Content }}{{ range .ToolCalls }}"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}\n{{ end }}'
)


class Lamp(pydantic.BaseModel):
    on: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It prefers pairs of letters: a stray byte fails a request, and white space would pad JSON without end."""
    network, tokenizer = tiny_llama()
    tokenizer.chat_template = JINJA
    with torch.no_grad():
        network.model.embed_tokens.weight[:, 0] = 10
        network.model.norm.weight[0] = 1
        network.lm_head.weight[:, 0] = 0
        network.lm_head.weight[:258, 0] = -5
        network.lm_head.weight[tokenizer.convert_tokens_to_ids(["Ġ", "Ċ", "ĉ", "č"]), 0] = -10
    folder = tmp_path_factory.mktemp("guarded")
    for part in (network, tokenizer):
        part.save_pretrained(folder / "checkpoint")
    return write_gguf(network, tokenizer, folder / "tiny.gguf")


@contextlib.contextmanager
def both_ways(server, has_fixed_seed=True):
    with server as url, guarded(url) as guard, httpx.Client(trust_env=False, timeout=120) as http:
        http.bare, http.guard, http.has_fixed_seed = url, guard, has_fixed_seed
        yield http


@pytest.fixture(scope="module")
def llama_cpp(model):
    with both_ways(llama_server(model, "--seed", "1", "--parallel", "2", "--ctx-size", "512")) as http:
        yield http


@pytest.fixture(scope="module")
def real_ollama(model):
    parameters = {"num_thread": 1, "num_ctx": 256, "seed": 1}
    with both_ways(ollama_server(model, template=GO_TEMPLATE, parameters=parameters)) as http:
        yield http


@pytest.fixture(scope="module")
def vllm(model):
    """Its seed starts one stream of draws for all requests, so no draw comes twice."""
    flags = ["--served-model-name", OLLAMA_MODEL, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += ["--structured-outputs-config", json.dumps({"backend": "xgrammar", "disable_any_whitespace": True})]
    with both_ways(vllm_server(model.parent / "checkpoint", "--seed", "1", *flags), has_fixed_seed=False) as http:
        yield http


@pytest.fixture(
    params=[
        pytest.param("llama_cpp", marks=needs_llama_cpp),
        pytest.param("real_ollama", marks=needs_ollama),
        pytest.param("vllm", marks=needs_vllm),
    ]
)
def server(request):
    return request.getfixturevalue(request.param)


@functools.cache
def openai_at(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="k", max_retries=0)


@functools.cache
def anthropic_at(url):
    return anthropic.Anthropic(base_url=url, api_key="k", max_retries=0)


def test_openais_client_gets_what_the_server_wrote(server):
    bare, client, greedy = openai_at(server.bare), openai_at(server.guard), {"temperature": 0}
    truth = bare.chat.completions.create(**ASK, **greedy, max_tokens=6, logprobs=True, top_logprobs=20).choices[0]
    got = client.chat.completions.create(**ASK, **greedy, max_tokens=6, logprobs=True, top_logprobs=20).choices[0]
    assert got.message.content == truth.message.content
    tops = [[top.logprob for top in each.logprobs.content[0].top_logprobs] for each in (got, truth)]
    assert tops[0] == pytest.approx(tops[1][:5], abs=1e-2)

    asked = {"model": OLLAMA_MODEL, "input": "hello", "max_output_tokens": 6, **greedy}
    text = bare.responses.create(**asked).output_text
    assert client.responses.create(**asked).output_text == text != ""
    events = list(client.responses.create(**asked, stream=True))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == text
    # vLLM joins the pieces that are ready together, so their number varies.
    kinds = [[event.type for event in each] for each in (events, bare.responses.create(**asked, stream=True))]
    assert list(dict.fromkeys(kinds[0])) == list(dict.fromkeys(kinds[1]))

    (listed,) = client.models.list()
    assert client.models.retrieve(listed.id).model_dump() == listed.model_dump()
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("../../props")
    assert server.get(server.guard + "/health").status_code == 200


def test_anthropics_client_gets_what_the_server_wrote(server):
    asked = ASK | {"max_tokens": 6, "system": "hi", "extra_body": {"temperature": 0}}
    truth, client = anthropic_at(server.bare).messages.create(**asked), anthropic_at(server.guard)
    with client.messages.stream(**asked) as stream:
        replies = [stream.get_final_message(), client.messages.create(**asked)]
    assert [(each.content[0].text, each.usage.output_tokens) for each in replies] == [(truth.content[0].text, 6)] * 2
    with pytest.raises(anthropic.BadRequestError, match="grammar is not allowed"):
        client.messages.create(**asked | {"extra_body": {"grammar": 'root ::= "a"'}})


def test_structured_output_works_by_default(server):
    reply = openai_at(server.guard).chat.completions.parse(**ASK, response_format=Lamp, max_tokens=60, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Lamp)


def test_equal_requests_get_equal_answers_and_unseeded_ones_do_not(server):
    def text(url, **more):
        reply = openai_at(url).chat.completions.create(**ASK, temperature=2, max_tokens=8, **more)
        if more.get("stream"):
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
        return reply.choices[0].message.content

    assert text(server.guard, seed=3) == text(server.guard, seed=3, stream=True) != text(server.bare, seed=3)
    assert (text(server.bare) == text(server.bare)) == server.has_fixed_seed
    assert text(server.guard) != text(server.guard)


@needs_llama_cpp
def test_llama_cpps_tool_calls_come_back(llama_cpp):
    """A random model opens a call only if a bias makes it."""
    opening = {str(letter_pair_tokenizer().convert_tokens_to_ids("zz")): 100}
    forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    with guarded(llama_cpp.bare, bias_tokens=1) as url:
        client = openai_at(url)
        create = functools.partial(client.chat.completions.create, **ASK, **forced, logit_bias=opening, max_tokens=60)
        message = create().choices[0].message
        pieces = [piece for chunk in create(stream=True) for piece in chunk.choices[0].delta.tool_calls or []]
        call = message.tool_calls[0]
        assert "".join(piece.function.arguments for piece in pieces if piece.index == 0) == call.function.arguments
        assert (call.function.name, list(json.loads(call.function.arguments))) == ("lamp", ["on"])

        turns = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
        asked = {"model": OLLAMA_MODEL, "messages": turns, "tools": TOOLS, "max_tokens": 2}
        counts = [each.chat.completions.create(**asked).usage for each in (client, openai_at(llama_cpp.bare))]
        assert counts[0].prompt_tokens == counts[1].prompt_tokens > 40


def test_a_round_of_tools_makes_the_same_prompt_in_the_other_apis(server):
    use = {"type": "tool_use", "id": "a", "name": "lamp", "input": {"on": True}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "done"}]}
    turns = [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    items = [
        *HELLO,
        {"type": "function_call", "call_id": "a", "name": "lamp", "arguments": '{"on": true}'},
        {"type": "function_call_output", "call_id": "a", "output": "done"},
    ]

    def texts(url):
        tools, greedy = [{"name": "lamp", "input_schema": ARGUMENTS}], {"extra_body": {"temperature": 0}}
        message = anthropic_at(url).messages.create(**ASK | {"messages": turns}, **greedy, tools=tools, max_tokens=4)
        response = openai_at(url).responses.create(
            model=OLLAMA_MODEL, input=items, tools=[{"type": "function", **FUNCTION}], max_output_tokens=4, **greedy
        )
        read = message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)
        return message.content[0].text, read, response.output_text, response.usage.input_tokens

    assert texts(server.guard) == texts(server.bare)


@needs_ollama
def test_ollamas_client_gets_what_the_server_wrote(real_ollama):
    bare, client = ollama.Client(real_ollama.bare), ollama.Client(real_ollama.guard)
    options = {"temperature": 0, "num_predict": 6}
    truth = bare.chat(**ASK, options=options).message.content
    assert "".join(part.message.content for part in client.chat(**ASK, options=options, stream=True)) == truth != ""
    asked = {"options": options, "logprobs": True, "top_logprobs": 20}
    got, truth = (each.generate(OLLAMA_MODEL, "a", **asked) for each in (client, bare))
    assert (got.response, got.context, got.eval_count) == (truth.response, truth.context, 6)
    assert [len(each.logprobs[0].top_logprobs) for each in (got, truth)] == [5, 20]
    Lamp.model_validate_json(client.chat(**ASK, format=Lamp.model_json_schema()).message.content)

    assert [each.model for each in (*client.list().models, *client.ps().models)] == [OLLAMA_MODEL] * 2
    assert bare.show(OLLAMA_MODEL).modelinfo["llama.embedding_length"] == 32
    shown = client.show(OLLAMA_MODEL)
    assert shown.modelinfo == {"general.architecture": "llama", "llama.context_length": 256}
    assert ("tools" in shown.capabilities, shown.parameters.split()) == (True, ["num_ctx", "256"])
    with pytest.raises(ollama.ResponseError, match=r"^model 'other' not found"):
        client.chat("other", HELLO)
    with pytest.raises(ollama.ResponseError, match="no such route"):
        client.delete(OLLAMA_MODEL)


@needs_ollama
@pytest.mark.parametrize("stream", [False, True])
def test_ollamas_tool_calls_come_back(real_ollama, stream):
    """A random model calls a tool only if a schema makes it write the call."""
    written = {"type": "object", "properties": {"name": {"const": "lamp"}, "arguments": ARGUMENTS}}
    with guarded(real_ollama.bare, allow_schemas=True) as url:
        client = ollama.Client(url)
        reply = client.chat(**ASK, tools=TOOLS, format=written | {"required": ["name", "arguments"]}, stream=stream)
        (message,) = [part.message for part in (reply if stream else [reply]) if part.message.tool_calls]
        assert [(call.function.name, list(call.function.arguments)) for call in message.tool_calls] == [
            ("lamp", ["on"])
        ]
        turns = [*HELLO, message, {"role": "tool", "tool_name": "lamp", "content": "done"}]
        assert client.chat(OLLAMA_MODEL, turns, tools=TOOLS, options={"num_predict": 2}).prompt_eval_count > 20


def first_token(http, url, prompt="hello", **settings):
    reply = http.post(url + "/v1/completions", json={"prompt": prompt, "max_tokens": 1, **settings})
    return reply.json()["choices"][0]["text"]


def true_values(http, prompt="hello"):
    reply = http.post(http.bare + "/completion", json={"prompt": prompt, "n_predict": 1, "n_probs": 1000}).json()
    return reply["completion_probabilities"][0]["top_logprobs"]


def boundary(holds, low, high):
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


@needs_llama_cpp
def test_a_search_on_min_p_reads_logits_only_without_the_guard(llama_cpp):
    """With a draw near 1 the answer is the last token that min_p keeps."""
    ranked = true_values(llama_cpp)

    def error(url, rank):
        def is_kept(gap):
            answer = first_token(llama_cpp, url, seed=LAST_DRAW, temperature=2, top_k=100, top_p=1, min_p=math.exp(gap))
            return answer not in [entry["token"] for entry in ranked[:rank]]

        return abs(boundary(is_kept, -8, 0) - ranked[rank]["logprob"] + ranked[0]["logprob"])

    assert max(error(llama_cpp.bare, rank) for rank in (10, 30)) < 1e-3
    assert max(error(llama_cpp.guard, rank) for rank in (10, 20, 30)) > 1e-2


@needs_llama_cpp
def test_a_greedy_search_on_a_penalty_ends_between_two_hundredths(llama_cpp):
    """Lifting the prompt's one token until it wins shows its logit, and no seed is involved."""
    prompt = [300] * 8
    ranked = true_values(llama_cpp, prompt)
    own = next(entry for entry in ranked if entry["id"] == 300)

    def read(url):
        def loses(lift):
            return first_token(llama_cpp, url, prompt, temperature=0, frequency_penalty=-lift) != own["token"]

        return boundary(loses, 0, 2)

    assert 8 * read(llama_cpp.bare) == pytest.approx(ranked[0]["logprob"] - own["logprob"], abs=5e-3)
    assert read(llama_cpp.guard) % 0.01 == pytest.approx(0.005, abs=1e-4)


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/responses"])
def test_a_route_that_would_hold_a_fixed_draw_is_closed_to_sampling(server, request, route):
    """llama.cpp and Ollama ignore a seed on Anthropic's route, and Ollama on the Responses route too."""
    body = (
        ASK | {"max_tokens": 8}
        if route == "/v1/messages"
        else {"model": OLLAMA_MODEL, "input": "hello", "max_output_tokens": 8}
    )

    def texts(url):
        replies = [server.post(url + route, json=body | {"temperature": 2, "seed": seed}) for seed in (1, 2)]
        return {text_of(each.json()) if each.is_success else each.json()["error"]["code"] for each in replies}

    def text_of(reply):
        return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]

    holds_draw = server.has_fixed_seed and (route == "/v1/messages" or "ollama" in request.node.callspec.id)
    if holds_draw:
        assert (len(texts(server.bare)), texts(server.guard)) == (1, {"fixed_seed"})
    else:
        assert len(texts(server.guard)) == 2
    assert server.post(server.guard + route, json=body | {"temperature": 0}).is_success


@needs_llama_cpp
def test_an_enum_compares_unlikely_tokens_which_is_why_it_needs_a_flag(llama_cpp):
    def winner(url, names):
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": names}}}
        body = {"messages": HELLO, "temperature": 0, "max_tokens": 8, "response_format": schema}
        reply = llama_cpp.post(url + "/v1/chat/completions", json=body)
        return json.loads(reply.json()["choices"][0]["message"]["content"]) if reply.is_success else None

    # The grammar allows a code fence, and this model takes it.
    ranked = [entry["token"] for entry in true_values(llama_cpp, '<user>hello<end><assistant>```json"')]
    with guarded(llama_cpp.bare, allow_schemas=True) as url:
        for rank in (100, 200, 300):
            assert winner(url, [ranked[rank + 20], ranked[rank]]) == ranked[rank]
    assert winner(llama_cpp.guard, ranked[:2]) is None


@needs_llama_cpp
def test_in_production_the_joined_model_answers_as_the_original(tmp_path, monkeypatch):
    network, tokenizer = tiny_llama()
    with torch.no_grad():
        network.lm_head.weight[:258] = 0
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path / "model")
    holdback.split(tmp_path / "model", private="0", out=tmp_path / "split")
    holdback.join(tmp_path / "split/public", tmp_path / "split/private", out=tmp_path / "joined")
    joined = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "joined/model")
    served = write_gguf(joined, tokenizer, tmp_path / "joined.gguf")
    (tmp_path / "keys.toml").write_text('[acme]\nkey = "acme-0123456789abcdef"\nquota = 100\n')
    monkeypatch.setenv("HOLDBACK_UPSTREAM_KEY", "owner")
    with (
        llama_server(served, "--api-key", "owner") as url,
        commanded("guard", url, "--port", 0, "--keys", tmp_path / "keys.toml") as guard,
    ):
        client = openai_at(guard.url).with_options(api_key="acme-0123456789abcdef")
        chunks = client.completions.create(model="m", prompt=[300, 400], temperature=0, max_tokens=4, stream=True)
        text = "".join(chunk.choices[0].text for chunk in chunks)
        assert client.get("/usage", cast_to=object)["spent"] == 6
    truth = network.generate(torch.tensor([[300, 400]]), max_new_tokens=4, do_sample=False)
    assert text == tokenizer.decode(truth[0, 2:])
