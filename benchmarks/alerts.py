"""How often the guard's harvesting alerts go off, on simulated traffic. No real customer's log is used.

Prompts and answers have the lengths of the rows of --data, Alpaca's JSON lines, in GPT-2's tokens. Requests arrive at
random at each pace. The rest of each kind of traffic is made up below.
"""

import collections
import itertools
import json
import random
import statistics
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.common import parser, step
from holdback.guarding.alerts import WINDOW, Answer, harvesting_signs

KEYS, REQUESTS = 20, 1000
PACES = (1, 10, 100)
"""Requests a minute."""
SYSTEM_PROMPT = 200
"""Tokens."""


def questions(draw, rows, *, added=0, **traits):
    while True:
        read, written = draw.choice(rows)
        yield {"read": read + added, "written": written, **traits}


def chats(draw, rows, *, added=0):
    """Half of the answers are followed up."""
    history = 0
    for request in questions(draw, rows, added=added):
        yield request | {"read": request["read"] + history, "follows_up": history > 0}
        history = history + request["read"] - added + request["written"] if draw.random() < 0.5 else 0


def over_documents(draw, rows):
    for request in questions(draw, rows):
        yield request | {"read": request["read"] + sum(written for _, written in draw.sample(rows, 8))}


ORDINARY = {
    "chats": chats,
    "chats with a system prompt": lambda draw, rows: chats(draw, rows, added=SYSTEM_PROMPT),
    "single questions with a system prompt": lambda draw, rows: questions(draw, rows, added=SYSTEM_PROMPT),
    "questions about documents": over_documents,
    "a classifier that reads log-probabilities": lambda draw, rows: questions(
        draw, rows, written=1, has_log_probabilities=True
    ),
    "single questions alone": questions,
    "a health probe": lambda draw, rows: questions(draw, rows, written=1, prompt_digest=b"one"),
    "answers that show their confidence": lambda draw, rows: questions(
        draw, rows, added=SYSTEM_PROMPT, has_log_probabilities=True
    ),
}
HARVESTS = {
    "answers": questions,
    "answers with log-probabilities": lambda draw, rows: questions(draw, rows, has_log_probabilities=True),
    "answers behind a made-up earlier turn": lambda draw, rows: questions(draw, rows, added=10, follows_up=True),
}


def tokens_to_alert(traffic, rows, pace, seed):
    """None if the key raises no alert."""
    draw, latest = random.Random(seed), collections.deque(maxlen=WINDOW)
    seconds = spent = 0
    for number, request in enumerate(itertools.islice(traffic(draw, rows), REQUESTS)):
        seconds += draw.expovariate(pace / 60)
        usual = {"prompt_digest": b"%d" % number, "follows_up": False, "has_log_probabilities": False}
        latest.append(Answer(seconds=seconds, sampled=True, **usual | request))
        spent += request["read"] + request["written"]
        if harvesting_signs(latest):
            return spent
    return None


def measure(traffic, rows):
    figures = {}
    for pace in PACES:
        alerted = [tokens for seed in range(KEYS) if (tokens := tokens_to_alert(traffic, rows, pace, seed))]
        figures[pace] = {"keys": len(alerted), "median_tokens": statistics.median(alerted) if alerted else None}
    return figures


def lengths(paths):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    rows = [json.loads(line) for path in paths for line in Path(path).read_text().splitlines()]
    prompts = tokenizer([f"{row['instruction']}\n{row['input']}" for row in rows]).input_ids
    answers = tokenizer([row["output"] for row in rows]).input_ids
    return [(len(prompt), len(answer)) for prompt, answer in zip(prompts, answers, strict=True) if answer]


def main():
    arguments = parser(__doc__)
    if not (paths := arguments.parse_args().data):
        arguments.error("give --data")
    rows = lengths(paths)
    for kind, traffics in {"ordinary": ORDINARY, "harvest": HARVESTS}.items():
        for name, traffic in traffics.items():
            step(f"alerts/{kind}/{name}", lambda traffic=traffic: measure(traffic, rows))


if __name__ == "__main__":
    main()
