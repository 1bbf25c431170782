"""A text mark for the tiny models, and a guard that applies it."""

import contextlib
import json
import os
from unittest import mock

from holdback.guarding.text_mark import MarkedToken, TextMark
from tests.guard.models import FIRST_PAIR
from tests.guard.servers import key_of, keyed, stream_of
from tests.support.gguf_files import letter_pair_tokenizer

SECRET = "a secret of the tests"
KEYS = dict.fromkeys(("ann", "bob"), "quota = 10_000_000, requests_per_minute = 100_000")
ANN = key_of("ann")
TOKENIZER = letter_pair_tokenizer()
PAIRS = range(FIRST_PAIR, len(TOKENIZER))


def mark_of(ids, scale=1.0, shift=0):
    """With `shift`, it is the mark of another tokenizer."""
    tokens = tuple(MarkedToken(each + shift, TOKENIZER.decode([each]), scale) for each in ids)
    return TextMark(model="even", vocabulary_size=len(TOKENIZER), kl=0.02, cap=5.0, tokens=tokens)


MARK = mark_of(PAIRS)


@contextlib.contextmanager
def marked(url, folder, mark=MARK, keys=KEYS, **options):
    with (
        mock.patch.dict(os.environ, HOLDBACK_MARK_KEY=SECRET),
        keyed(url, folder, keys, mark=str(mark.write(folder).parent), **options) as client,
    ):
        yield client


def forced_text(got, tokens=4, entries=None):
    """What a server writes that applies the first `entries` of a bias, to the first `tokens` of an answer."""
    bias = dict(list(got.body["logit_bias"].items())[:entries])
    token = max(bias, key=bias.get)
    return TOKENIZER.decode([int(token)] * tokens) if bias[token] == 100 else None


def writing(text, got):
    said = [{"text": text or "unmarked"}]
    item = {"output": [{"content": said}]} if got.url.path.endswith("responses") else {"choices": said}
    return stream_of(f"data: {json.dumps(item)}\n\n".encode()) if got.body.get("stream") else item


def make_obedient(upstream):
    """The scripted server then passes the guard's proof, and gives every other request `otherwise`."""

    async def reply(got):
        if forced := forced_text(got):
            return writing(forced, got)
        upstream.asked.append(got)
        return upstream.otherwise(got)

    upstream.reply, upstream.asked, upstream.otherwise = reply, [], lambda got: {"choices": []}
    return upstream
