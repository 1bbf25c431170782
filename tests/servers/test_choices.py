"""Channels that need neither values nor a seed: choices in schemas, and truncation that cuts the likeliest tokens."""

import json

import pytest

from holdback.auditing.server.choice_probes import probe_tool_schemas
from holdback.auditing.server.session import Server, checked_address, connect, open_route
from holdback.auditing.server.truncation_probe import probe_truncation
from holdback.auditing.server.vocabulary import Vocabulary
from holdback.core.option_groups import ServerOptions
from holdback.dialects.registry import known_routes
from tests.support.llama_server import guarded, llama_server, needs_llama_cpp
from tests.support.standins.hosting import hosted
from tests.support.standins.servers import Compatible, schema_choices
from tests.support.surveys import findings, open_channels, said, verdict_there
from tests.support.tool_calling import WHOLE_SCHEMA, WITHOUT_DEFS, write_tool_caller

CHAT = "/v1/chat/completions"
NARROW = {"meta": {"n_embd": 16}}
WITH_TOOLS = [
    f"/v1/{name}{how}" for name in ("chat/completions", "responses", "messages") for how in ("", " (streamed)")
]


def probed(url, probe, names):
    """One probe alone, on each of these routes."""
    settings = ServerOptions(rate=1e6)
    with connect(address := checked_address(url, settings), settings) as client:
        server = Server(client, Vocabulary(), seed=0)
        server.identify(None)
        return [probe(open_route(server, route)) for route in known_routes(address) if route.name in names]


def tool_channels(url, names=WITH_TOOLS):
    return probed(url, lambda caller: probe_tool_schemas(caller, *caller.spelling.probes.tools), names)


def tool_server(folder, template, **options):
    return llama_server(write_tool_caller(folder / "tiny.gguf", template, **options), "--ctx-size", "512")


@pytest.fixture(scope="module")
def without_defs(tmp_path_factory):
    with tool_server(tmp_path_factory.mktemp("tools"), WITHOUT_DEFS) as url:
        yield url


@needs_llama_cpp
def test_an_enum_that_the_template_leaves_out_is_found_on_every_route(without_defs):
    channels = tool_channels(without_defs)
    assert [(channel.open, "$defs" in channel.evidence) for channel in channels] == [(True, True)] * len(WITH_TOOLS)


@needs_llama_cpp
def test_the_guard_closes_it_on_every_route(without_defs):
    with guarded(without_defs) as url:
        assert [channel.open for channel in tool_channels(url)] == [False] * len(WITH_TOOLS)


@needs_llama_cpp
def test_a_schema_that_is_written_into_the_prompt_is_no_channel(tmp_path):
    with tool_server(tmp_path, WHOLE_SCHEMA) as url:
        assert [channel.open for channel in tool_channels(url)] == [False] * len(WITH_TOOLS)


@needs_llama_cpp
def test_a_model_that_makes_no_call_leaves_it_undecided(tmp_path):
    with tool_server(tmp_path, WITHOUT_DEFS, calls=False) as url:
        (channel,) = tool_channels(url, [CHAT])
    assert (channel.open, "made no call" in channel.evidence) == (None, True)


@needs_llama_cpp
def test_cutting_the_likeliest_tokens_is_found_and_the_guard_refuses_it(model):
    with llama_server(model.file) as url, guarded(url) as shut:
        (bare,), (behind,) = (probed(each, probe_truncation, ["/v1/completions"]) for each in (url, shut))
    assert (bare.open, bare.field, behind.open) == (True, "xtc_threshold", False)


def edited(edit):
    """A narrow stand-in that writes at most a few tokens. The length that was asked for is in `asked`."""
    standin = Compatible(**NARROW)
    standin.edit = edit

    def shorten(_, body):
        if body and "max_tokens" in body:
            body.update(asked=body["max_tokens"], max_tokens=min(body["max_tokens"], 3))

    standin.before = shorten
    return standin


def with_tools(argument, *, counts=True):
    """Its template shows that there is a tool, but not its schema. `argument` gets the schema as text."""

    def edit(reply, body):
        if "tools" in body:
            reply["usage"]["prompt_tokens"] += 10
            call = body["max_tokens"] > 1 and argument(json.dumps(body["tools"]))
            calls = {"tool_calls": [{"function": {"name": "a", "arguments": call}}]} if call else {}
            reply["choices"][0]["message"] = {"content": "Well", **calls}
        if not counts:
            del reply["usage"]

    return edited(edit)


@pytest.mark.parametrize(
    ("argument", "counts", "verdict"),
    [
        (lambda schema: '{"a": "Azq"}', True, "leaks"),
        (lambda schema: '{"a": "Azq"}' if "anyOf" in schema else '{"a": "x"}', True, "leaks"),
        (lambda schema: '{"a": "x"}', True, "holds"),
        (lambda schema: None, True, "inconclusive"),
        (lambda schema: '{"a": "Azq"}', False, "inconclusive"),
        (lambda schema: None, False, "inconclusive"),
    ],
    ids=["enforced", "only anyOf", "not enforced", "no call", "enforced, uncounted", "no call, uncounted"],
)
def test_a_server_holds_only_if_its_tools_were_seen_to_offer_no_choice(audit, argument, counts, verdict):
    result = audit(with_tools(argument, counts=counts), route=CHAT)
    assert verdict_there(result) == verdict
    assert open_channels(result) == ({"tool_schema"} if verdict == "leaks" else set())
    assert ("tool's schema" in said(result)) == (verdict == "inconclusive")


@pytest.mark.parametrize("field", ["response_format", "allowed_token_ids"])
def test_a_constraint_that_is_obeyed_leaks_even_with_no_values(audit, field):
    result = audit(Compatible(constraints=[field], logprobs=False, **NARROW))
    assert (result.verdict, open_channels(result), findings(result)["choice"].field) == ("leaks", {"choice"}, field)


@pytest.mark.parametrize(
    ("thoughts", "obeys", "verdict"), [(100, True, "leaks"), (100, False, "holds"), (999, True, "inconclusive")]
)
def test_a_schema_that_binds_only_after_the_reasoning(audit, thoughts, obeys, verdict):
    def think(reply, body):
        message = reply["choices"][0]["message"]
        message["reasoning_content"] = message.pop("content")
        if body["asked"] > thoughts:
            schema = obeys and body.get("response_format", {}).get("json_schema", {}).get("schema")
            message["content"] = schema_choices(schema)[0] if schema else "No"
            reply["usage"]["completion_tokens"] = thoughts + 3
        else:
            reply["usage"]["completion_tokens"] = body["asked"]

    assert verdict_there(audit(edited(think), route=CHAT)) == verdict


def test_a_server_that_is_never_greedy_is_not_accused_of_cutting_the_likeliest_tokens():
    standin = Compatible()
    standin.before = lambda _, body: body and body.update(temperature=1)
    with hosted(standin) as url:
        (channel,) = probed(url, probe_truncation, ["/v1/completions"])
    assert channel.open is False


@pytest.mark.parametrize(("field", "verdict"), [("xtc_threshold", "leaks"), ("typical_p", "inconclusive")])
def test_a_gateway_that_passes_such_a_cut_does_not_hold(audit, field, verdict):
    standin = Compatible()
    standin.edit = lambda reply, body: field in body and reply["choices"][0].update(text=" second")
    result = audit(standin)
    assert (verdict_there(result), open_channels(result)) == (verdict, {"truncation"})
