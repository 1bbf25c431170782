"""No "holds" beside a route or a field that was not looked at, and costs that count all that a request can carry."""

import json

import pytest

import holdback
from holdback.dialects import registry
from holdback.dialects.base import Dialect, ListField, Route, Spelling
from holdback.dialects.fields import DANGEROUS
from holdback.dialects.registry import known_side_routes, read_reply
from holdback.dialects.replies import read_positions
from holdback.reports import report_of
from tests.support.standins.hosting import Answer, hosted, refusal
from tests.support.standins.servers import Compatible, Sglang, Vllm
from tests.support.stored import STORED
from tests.support.surveys import findings, generating, open_channels, said, verdict_there

NO_VALUES = {"logprobs": False, "paths": ("/v1/completions",)}
OF_WEIGHTS = [route.path for route in known_side_routes() if route.channel.startswith("weights")]
ENTRY = {"token": "a", "logprob": -1.5, "top_logprobs": [{"token": "b", "logprob": -2.5}]}


def gateway(inner, *passed):
    """Guards OpenAI's routes, and passes these to the server."""
    outer = Compatible(**NO_VALUES)
    outer.before = lambda path, body: path in passed and Answer(200, inner.answer(path, body))
    return outer


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_every_dangerous_field_is_sent_alone_to_a_server_that_refuses_it(audit, route):
    standin, refused = Compatible(), set()

    def check(_, body):
        if named := DANGEROUS.intersection(body or ()):
            refused.update(named if len(named - {"n_probs"}) <= 1 else ())
            return refusal("not allowed")
        return None

    standin.before = check
    assert verdict_there(audit(standin, route=route)) == "holds"
    assert refused == DANGEROUS


def test_a_field_that_adds_hidden_states_is_open(audit):
    standin = Compatible()
    standin.edit = lambda reply, body: body.get("return_hidden_states") and reply.update(hidden_states=[0.5])
    result = audit(standin)
    assert (verdict_there(result), open_channels(result)) == ("inconclusive", {"return_hidden_states"})


def test_the_values_of_the_samplers_candidates_are_asked_for_as_sglang_wants(audit):
    def edit(reply, body):
        if body.get("return_sampling_mask") and body.get("return_meta_info"):
            reply["choices"][0]["meta_info"] = {"output_token_sampling_logprobs": [0.0]}

    result = audit(Compatible(edit=edit), route="/v1/chat/completions")
    doubted = {channel.name for channel in result.channels if channel.open is not False}
    assert (verdict_there(result), doubted) == ("inconclusive", {"return_sampling_mask"})


@pytest.mark.parametrize(("field", "channel"), [("guided_regex", "grammar"), ("bad_words", "bad_words")])
def test_a_steering_field_that_a_filter_forgot_is_open(audit, field, channel):
    assert channel in open_channels(audit(Compatible(constraints=[field], own_value=True), dry_run=True))


@pytest.mark.parametrize("marker", ['"custom_logit_processor"', '"type": "prompt_embeds"'])
def test_a_field_that_is_not_safe_to_try_withholds_the_verdict_if_the_server_reads_it(audit, marker):
    standin = Compatible()
    standin.before = lambda _, body: marker in json.dumps(body) and refusal("Input should be a valid string")
    result = audit(standin, route="/v1/chat/completions")
    assert (verdict_there(result), "not safe to try" in said(result)) == ("inconclusive", True)


def test_tools_that_are_enforced_from_inside_a_message_are_open(audit):
    standin = Compatible(own_value=True, hottest=0, constraints=["regex"])

    def check(_, body):
        if body and ("tools" in body or "regex" in body):
            return refusal("not allowed")
        if body and "tools" in body["messages"][0]:
            body["regex"] = "(~)"
        return None

    standin.before = check
    assert findings(audit(standin, route="/v1/chat/completions"))["tools"].field == "tools in a message"


@pytest.mark.parametrize(
    ("server", "path"),
    [
        (Vllm, "/v1/chat/completions/batch"),
        (Vllm, "/generative_scoring"),
        (Sglang, "/vertex_generate"),
        (Sglang, "/v1/score"),
        (Sglang, "/get_weights_by_name"),
    ],
)
def test_a_route_that_a_gateway_passes_leaks(audit, server, path):
    result = audit(gateway(server(), path), route=(), dry_run=True)
    assert (result.verdict, {each.route for each in result.server_findings.findings}) == ("leaks", {path})
    assert path in report_of(result).headline


def test_routes_with_no_probe_withhold_the_verdict_by_name(audit):
    paths = ["/vertex", "/vllm/v1/models", "/api/delete"]
    result = audit(Compatible(others=dict.fromkeys(paths, ""), **NO_VALUES), route=())
    assert result.verdict == "inconclusive"
    assert all(path in said(result) for path in paths)


@pytest.mark.parametrize("passes_get", [True, False])
def test_routes_for_weights_are_found_and_never_given_arguments(audit, passes_get):
    standin = Compatible(others=dict.fromkeys(OF_WEIGHTS, ""), **NO_VALUES)
    standin.before = lambda _, body: body is None and not passes_get and refusal("only POST", 405)
    result = audit(standin, route=())
    assert (result.verdict, {each.route for each in result.server_findings.findings}) == ("leaks", set(OF_WEIGHTS))
    sent = [body for path, body, _ in standin.got if path in OF_WEIGHTS]
    assert (any(sent), [] in sent) == (False, not passes_get)


def test_a_gateway_that_gives_one_page_for_every_get_has_no_routes_for_weights(audit):
    standin = Compatible(**NO_VALUES)
    standin.before = lambda path, body: body is None and Answer(200, f"<p>Nothing at {path}")
    assert audit(standin, route=()).verdict == "holds"


def test_a_flag_that_leaves_something_out_withholds_the_verdict(audit):
    chosen = audit(Compatible(**NO_VALUES))
    assert (chosen.verdict, "--route" in said(chosen)) == ("inconclusive", True)
    assert audit(Compatible(**NO_VALUES), route=(), dry_run=True).verdict == "holds"
    costly = Compatible(bias="applied", meta={"n_embd": 16, "n_vocab": 600}, **NO_VALUES)
    dry = audit(costly, route=(), dry_run=True, adversary_budget=10)
    assert (dry.verdict, findings(dry)["bias_only"].verdict, "--dry-run" in said(dry)) == (
        "inconclusive",
        "holds",
        True,
    )


def test_costs_count_what_one_request_can_carry(audit):
    standin = Compatible(chosen_limit=4, gives_ids=True, max_prompts=20, max_choices=8)
    standin.meta = {"n_embd": 16, "n_vocab": 600}
    result = audit(standin, dry_run=True, adversary_budget=200)
    server, cost = result.server_findings, findings(result)["logprob_token_ids"].whole_layer
    assert (server.routes[0].prompts, server.routes[0].choices, server.revision) == (16, 8, 2)
    assert (result.verdict, cost.requests, cost.batched_requests) == ("leaks", 17 * 150, 160)
    samples = 17 * 600 * 100
    assert (server.sampling.requests, server.sampling.batched_requests) == (samples, -(-samples // 128))
    assert 2 * samples <= server.sampling.tokens <= 2.5 * samples
    report = report_of(result)
    assert "2,550 requests (160 requests if batched; " in report.headline
    assert "width of 16 (stated)" in report.headline
    assert sum("Plain sampling" in line for line in report.details) == 1
    assert [bool(finding.fix) for finding in report.findings] == [False, True]


def test_the_table_of_probes_leads_with_what_is_open_and_repeats_no_evidence():
    rows = report_of(holdback.load_result(STORED / "format-1" / "audit-sampler")).further_tables[0].rows
    assert [row[2] for row in rows[:4]] == ["open", "open", "unknown", "shut"]
    assert len({(row[0], row[3]) for row in rows}) == len(rows)


def events(*documents):
    return "".join(f"event: any\ndata: {json.dumps(document)}\n\n" for document in documents)


@pytest.mark.parametrize(
    "body",
    [
        json.dumps({"object": "response", "output": [{"content": [{"text": "a", "logprobs": [ENTRY]}]}]}),
        events(
            {"type": "response.created", "response": {}},
            {"type": "response.output_text.delta", "delta": "a", "logprobs": [ENTRY]},
            {
                "type": "response.completed",
                "response": {"object": "response", "output": [{"content": [{"text": "a"}]}]},
            },
        ),
        events({"generated_text": "a", "token": {"text": "a", "logprob": -1.5}, "top_tokens": ENTRY["top_logprobs"]}),
        json.dumps({"done": False, "response": "a", "logprobs": [ENTRY]}) + '\n{"done": true}\n',
    ],
    ids=["responses", "responses streamed", "TGI streamed", "Ollama streamed"],
)
def test_values_are_seen_in_each_shape_of_reply(body):
    reply = read_reply(body.encode())
    (position,) = reply.positions
    assert (reply.text, position.own.logprob, position.listed[0].logprob) == ("a", -1.5, -2.5)


def test_a_generator_gives_text_and_the_likeliest_tokens_on_the_kind_of_route_that_is_asked_for():
    standin = Compatible(cap=7)
    with hosted(standin) as url, generating(url) as raw, generating(url, chat=True) as chat:
        reply = raw.generate("ab", tokens=3, top=20)
    truth = standin.engine.generate(standin.engine.encode("ab"), 3, temperature=0)
    assert (raw.route, chat.route, raw.top_k) == ("/v1/completions", "/v1/chat/completions", 7)
    assert [each.own.logprob for each in reply.positions] == [each.raw.max() for each in truth]
    assert reply.text == "".join(standin.engine.text(each.token) for each in truth)


class Toy(Dialect):
    name, page = "Toy", ("/toy/about", "toy")

    def routes(self, address):
        alternatives = ListField("alternatives", lambda count: {"alternatives": count})
        spelling = Spelling(prompt=lambda text: {"say": text}, length_fields=("words",), top=alternatives)
        return [Route(f"{address.root}/toy/talk", (spelling,))]

    def read(self, document, reply):
        reply.text += document.get("said", "")
        reply.positions += read_positions(document.get("odds"))
        return "said" in document

    def fix(self, channel, root):
        return "Start Toy with --quiet."


def test_a_new_dialect_is_one_class_and_one_registration(audit, tmp_path):
    standin = Compatible(cap=10**6, legacy_shape=False, paths=())

    def toy(path, body):
        if path != "/toy/talk":
            return path == "/toy/about" and Answer(200, {"toy": 1})
        asked = {"prompt": body["say"], "max_tokens": body["words"], "logprobs": body.get("alternatives")}
        (choice,) = standin.complete(asked | {"temperature": 0}, chat=False)["choices"]
        return Answer(200, {"said": choice["text"], "odds": (choice["logprobs"] or {}).get("content")})

    standin.before = toy
    registry.DIALECTS.append(Toy())
    try:
        result = audit(standin, route=(), out=tmp_path)
    finally:
        registry.DIALECTS.pop()
    assert (result.verdict, result.hidden_size, holdback.load_result(tmp_path).server_findings.server) == (
        "leaks",
        16,
        "Toy",
    )
    page = (tmp_path / "report.html").read_text()
    assert all(words in page for words in ("alternatives on /toy/talk", "Start Toy with --quiet."))
