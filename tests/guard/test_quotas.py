"""A key's quota, before servers whose counts are low, late or missing, and servers that ignore a limit."""

import json

import pytest

from holdback import InputError
from tests.guard.servers import key_of, keyed, spent_by, stream_of

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ANN = key_of("ann")
PROSE = "word " * 400


@pytest.fixture
def start(upstream, tmp_path):
    return lambda quota, **policy: keyed(upstream.url, tmp_path, {"ann": f"quota = {quota}"}, **policy)


def events(*items):
    return stream_of(*(f"data: {json.dumps(item)}\n\n".encode() for item in items), b"data: [DONE]\n\n")


def usage(read, written):
    return {"usage": {"prompt_tokens": read, "completion_tokens": written}}


def asking(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


@pytest.mark.parametrize(
    ("reply", "least"),
    [
        ({"choices": [{"text": "word " * 50}]}, 50),
        ({"choices": [{"text": "word " * 50}], **usage(1, 1)}, 50),
        ({"choices": [{"index": n, "text": "word " * 50} for n in range(3)], **usage(1, 50)}, 150),
        ({"choices": [{"message": {"reasoning_content": "word " * 50}}], **usage(1, 0)}, 50),
        ({"choices": [{"message": {"tool_calls": [{"function": {"arguments": "word " * 50}}]}}], **usage(1, 0)}, 50),
    ],
    ids=["no count", "a false count", "the count of one choice", "reasoning", "a tool call"],
)
def test_text_that_the_server_did_not_count_is_charged(start, upstream, reply, least):
    upstream.reply = reply
    with start(1000) as client:
        assert client.post(COMPLETIONS, json={"max_tokens": 50}, headers=ANN).status_code == 200
        assert least <= spent_by(client, "ann") <= least + 1


def test_a_count_does_not_cover_the_text_that_follows_it(start, upstream):
    upstream.reply = events({"choices": [], **usage(3, 1)}, {"choices": [{"text": "abcd"}]})
    with start(1000) as client:
        client.post(COMPLETIONS, json={"max_tokens": 50, "stream": True}, headers=ANN)
        assert spent_by(client, "ann") == 3 + 4


def test_tokens_written_to_the_servers_cache_are_charged(start, upstream):
    counts = {"input_tokens": 1, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 300, "output_tokens": 4}
    upstream.reply = {"type": "message", "usage": counts}
    with start(10_000) as client:
        client.post("/v1/messages", json=asking(PROSE, max_tokens=9, temperature=0), headers=ANN)
        assert spent_by(client, "ann") == 325


@pytest.mark.parametrize("stream", [False, True])
def test_a_server_that_ignores_the_limit_gives_no_more_than_is_paid_for(start, upstream, stream):
    whole = {"choices": [{"text": "a" * 1000}], **usage(1, 1000)}
    upstream.reply = events(*[{"choices": [{"text": "a"}]}] * 1000) if stream else whole
    with start(100) as client:
        reply = client.post(COMPLETIONS, json={"max_tokens": 10}, headers=ANN)
        assert "insufficient_quota" in reply.text
        assert (reply.text.count('"text"') <= 110, spent_by(client, "ann") <= 100) == (True, True)


def test_a_prompt_that_fits_is_counted_by_the_server_and_not_refused_for_its_bytes(start, upstream):
    upstream.reply = {"choices": [], **usage(400, 1)}
    with start(1000) as client:
        replies = [client.post(CHAT, json=asking(PROSE, max_tokens=50), headers=ANN) for _ in range(3)]
        assert [each.status_code for each in replies] == [200, 200, 429]
        assert ([got.body["max_tokens"] for got in upstream.got], spent_by(client, "ann")) == ([1, 50] * 2, 802)


def test_refused_prompts_cannot_keep_the_server_counting(start, upstream):
    upstream.reply = {"choices": [], **usage(2000, 1)}
    with start(1000) as client:
        assert {client.post(CHAT, json=asking(PROSE), headers=ANN).status_code for _ in range(20)} == {429}
        assert (len(upstream.got), spent_by(client, "ann")) == (8, 0)


def test_a_stream_that_ends_without_a_count_pays_for_its_prompt_in_tokens(start, upstream):
    async def answer(got):
        return events({"choices": [{"delta": {"content": "a"}}]}) if got.body["stream"] else usage(400, 1)

    upstream.reply = answer
    with start(10**6) as client:
        client.post(CHAT, json=asking(PROSE, stream=True), headers=ANN)
        assert spent_by(client, "ann") == 401


def test_a_picture_is_not_charged_by_its_bytes(start, upstream):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 500_000}}
    upstream.reply = {"choices": [], **usage(700, 1)}
    with start(20_000) as client:
        assert client.post(CHAT, json=asking([picture], max_tokens=9), headers=ANN).status_code == 200
        assert (len(upstream.got), spent_by(client, "ann")) == (1, 701)


@pytest.mark.parametrize(
    ("quota", "context", "limit"),
    [
        (10**6, None, None),
        (20_000, 8192, None),
        (20_000, None, 19_968),
        (8200, 8192, None),
        (5000, 8192, 4968),
        (100, 8192, 68),
    ],
)
def test_a_request_with_no_limit_gets_one_unless_its_key_can_pay_for_any_answer(start, upstream, quota, context, limit):
    """32 tokens are set aside for the prompt."""
    upstream.pages["/v1/models"] = {"data": [{"id": "m", "max_model_len": context}]}
    with start(quota) as client:
        client.post(CHAT, json={}, headers=ANN)
    assert upstream.got[0].body.get("max_tokens") == limit


def test_an_answer_longer_than_usual_is_paid_for_as_it_comes(start, upstream):
    upstream.reply = events({"choices": [{"text": PROSE * 20}]}, {"choices": [], **usage(1, 8000)})
    with start(10**6) as client:
        assert "error" not in client.post(COMPLETIONS, json={"stream": True}, headers=ANN).text
        assert spent_by(client, "ann") == 8001


def test_what_runs_no_model_is_free_and_embeddings_are_not(start, upstream):
    with start(3000, allow_embeddings=True) as client:
        upstream.reply = {"input_tokens": 400}
        assert client.post("/v1/messages/count_tokens", json=asking(PROSE), headers=ANN).json() == upstream.reply
        assert spent_by(client, "ann") == 0
        upstream.reply = {"data": [], "usage": {"prompt_tokens": 400}}
        replies = [client.post("/v1/embeddings", json={"input": [PROSE] * n}, headers=ANN) for n in (1, 100)]
        assert ([each.status_code for each in replies], spent_by(client, "ann")) == ([200, 429], 400)


def test_another_name_for_the_limit_cannot_be_allowed_beside_keys(start):
    with pytest.raises(InputError, match="n_predict would get round"), start(100, allow_field=["n_predict"]):
        pass
