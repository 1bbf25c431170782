"""Requests that no holdback client would send."""

import hashlib
import json
import random
import struct

import pytest
import safetensors.torch
import torch

from holdback.guarding.asgi import Refusal
from holdback.ship.halves.caches import transcribe
from holdback.ship.serve import wire
from tests.deployment import deployed
from tests.deployment.deployed import ACME, BOLT

LIMITS = wire.Limits(vocabulary_size=260, max_batch=4, max_length=32, max_batch_tokens=64)
TOKENS = transcribe(torch.tensor([[5, 6, 7]]))


@pytest.fixture(scope="module")
def clients(halves, tmp_path_factory):
    keys = deployed.write_keys(tmp_path_factory.mktemp("keys"))
    with (
        deployed.served(halves(), keys=keys, max_batch=4, max_length=32, max_batch_tokens=64) as url,
        deployed.raw_client(halves(), url, ACME) as acme,
        deployed.raw_client(halves(), url, BOLT) as bolt,
    ):
        yield acme, bolt


def post(client, body, conversation=None, **headers):
    headers |= {wire.CONVERSATION_HEADER: conversation} if conversation else {}
    return client.post(wire.STATES_ROUTE, content=body, headers=headers)


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def body_of(transcript, past_length=0):
    return wire.encode_request(wire.StatesRequest.continuing(transcript, past_length))


def of_shape(rows, length):
    return body_of(transcribe(torch.ones(rows, length)))


def with_entry(column, value):
    tokens = transcribe(torch.tensor([[5, 6]]), torch.ones(1, 2), torch.tensor([[0, 1]]))
    tokens[0, 1, column] = value
    return body_of(tokens)


def framed(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def test_a_client_written_from_the_docs_gets_the_states(clients, whole):
    def entry(dtype, shape, start, stop):
        return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}

    past, new = struct.pack("<6i", 5, -1, -1, 6, -1, -1), struct.pack("<3i", 7, -1, -1)
    header = {
        "tokens": entry("I32", [1, 1, 3], 0, 12),
        "past_length": entry("I32", [1], 12, 16),
        "past_digests": entry("U8", [1, 32], 16, 48),
    }
    post(clients[0], framed({"tokens": entry("I32", [1, 2, 3], 0, 24)}, past), "docs")

    reply = post(clients[0], framed(header, new + struct.pack("<i", 2) + hashlib.sha256(past).digest()), "docs")

    expected = whole(torch.tensor([[5, 6, 7]]), output_hidden_states=True).hidden_states[2][:, 2:]
    torch.testing.assert_close(safetensors.torch.load(reply.content), {"states": expected}, atol=1e-5, rtol=0)


def test_another_customers_conversation_is_out_of_reach(clients):
    acme, bolt = clients
    post(acme, body_of(TOKENS[:, :2]), "ours")

    assert refusal(post(bolt, body_of(TOKENS, 2), "ours")) == (404, "unknown_conversation")
    post(bolt, body_of(TOKENS), "ours", **{wire.ENDED_HEADER: "ours"})
    assert post(acme, body_of(TOKENS, 2), "ours").status_code == 200


@pytest.mark.parametrize("past", [transcribe(torch.tensor([[5, 9, 7]])), transcribe(torch.tensor([[5, 6, 7, 8]]))])
def test_a_past_that_the_server_does_not_hold_is_refused(past, clients):
    post(clients[0], body_of(TOKENS[:, :2]), "short")

    assert refusal(post(clients[0], body_of(past, past.shape[1] - 1), "short")) == (409, "past_not_held")


def test_a_request_sent_twice_gets_the_same_answer(clients):
    post(clients[0], body_of(TOKENS[:, :2]), "twice")

    first, second = (post(clients[0], body_of(TOKENS, 2), "twice") for _ in range(2))

    assert (first.status_code, first.content) == (200, second.content)


BAD = {
    "id too high": (with_entry(0, 260), 400, "out_of_range"),
    "id negative": (with_entry(0, -1), 400, "out_of_range"),
    "mask": (with_entry(1, 2), 400, "out_of_range"),
    "half of the positions": (with_entry(2, -1), 400, "out_of_range"),
    "position": (with_entry(2, 32), 400, "out_of_range"),
    "rows": (of_shape(5, 1), 400, "batch_too_large"),
    "length": (of_shape(1, 33), 400, "too_long"),
    "length with the past": (body_of(transcribe(torch.ones(1, 33)), 32), 400, "too_long"),
    "area": (of_shape(4, 17), 400, "too_many_tokens"),
    "size": (bytes(LIMITS.body_bytes + 1), 413, "body_too_large"),
    "nothing": (b"", 400, "malformed_body"),
    "json": (b'{"tokens": [5]}', 400, "malformed_body"),
    "cut off": (body_of(TOKENS)[:-1], 400, "malformed_body"),
    "no tokens": (of_shape(1, 0), 400, "malformed_body"),
    "floats": (safetensors.torch.save({"tokens": TOKENS.float()}), 400, "malformed_body"),
    "states": (safetensors.torch.save({"tokens": TOKENS, "states": torch.ones(1)}), 400, "malformed_body"),
    "flat": (safetensors.torch.save({"tokens": TOKENS[0]}), 400, "malformed_body"),
    "past without a conversation": (body_of(TOKENS, 2), 400, "malformed_header"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_request_is_refused_and_costs_nothing(name, clients):
    (body, *expected), client = BAD[name], clients[0]
    before = client.get(wire.ABOUT_ROUTE).json()["tokens_left"]

    assert refusal(post(client, body)) == tuple(expected)
    assert client.get(wire.ABOUT_ROUTE).json()["tokens_left"] == before


def test_a_body_of_unstated_length_is_cut_off_too(clients):
    assert refusal(post(clients[0], iter([bytes(1000)] * 50))) == (413, "body_too_large")


def test_there_are_no_other_routes(clients):
    for route in ("/docs", "/openapi.json", "/v1/completions", wire.STATES_ROUTE):
        assert refusal(clients[0].get(route))[1] == "unknown_route"


def mutants(count):
    """Valid bodies with bytes changed, and with well-formed headers that lie."""
    draw = random.Random(0)
    odd = [-1, 0, 1, 3, 12, 32, 2**31, 2**63, 2**64, 1.5, None, "I32", "U8", "F4", "BOOL", [], {}]
    for _ in range(count):
        body = bytearray(draw.choice([body_of(TOKENS), body_of(TOKENS, 2), with_entry(0, 9), of_shape(4, 2)]))
        end = 8 + int.from_bytes(body[:8], "little")
        if draw.random() < 0.4:
            header = json.loads(body[8:end])
            entry = header[draw.choice(sorted(header))]
            values = [draw.choice(odd), [draw.choice(odd) for _ in range(draw.randrange(5))], entry["shape"][::-1]]
            entry[draw.choice(sorted(entry))] = draw.choice(values)
            yield framed(header, bytes(body[end:]))
            continue
        for _ in range(draw.randint(1, 3)):
            place = draw.randrange(draw.choice([0, end]), len(body) + 3)
            body[place : place + draw.choice([0, 1, 1, 1, 1, 4])] = draw.randbytes(draw.choice([0, 1, 1, 1, 1]))
        yield bytes(body)


def test_the_decoder_refuses_a_mutant_or_keeps_it_within_limits():
    accepted = 0
    for body in mutants(8000):
        try:
            request = wire.decode_request(body, LIMITS)
        except Refusal:
            continue
        accepted += 1
        rows, length, _ = request.tokens.shape
        assert 1 <= rows <= 4
        assert 1 <= request.past_length + length <= 32
        assert all(
            0 <= token < 260 and -1 <= mask <= 1 and -1 <= at < 32
            for token, mask, at in request.tokens.view(-1, 3).tolist()
        )
    assert 100 < accepted < 4000


def test_no_mutant_fails_the_server(clients):
    statuses = {post(clients[0], body, "fuzz").status_code for body in mutants(300)}

    assert {200, 400} <= statuses <= {200, 400, 404, 409}


@pytest.mark.parametrize(
    "body", [b"", *(safetensors.torch.save({"states": each}) for each in (torch.ones(1, 2, 8), TOKENS))]
)
def test_the_client_refuses_states_that_do_not_answer_its_request(body):
    with pytest.raises(ValueError, match="states"):
        wire.decode_states(body, wire.StatesRequest(TOKENS))
