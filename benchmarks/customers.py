"""Customers' keys: how often alerts go off, and how soon a revoked key is refused."""

import collections
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from transformers import AutoTokenizer

import holdback
from benchmarks.common import parser, run_part, step
from holdback.guarding.alerts import WINDOW, AnswerShape, harvesting_signs
from tests.guard.models import write_pair_writer
from tests.guard.servers import commanded
from tests.support.llama_server import llama_server

CLIENTS, ROUNDS = 16, 10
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
        latest.append(AnswerShape(seconds=seconds, sampled=True, **usual | request))
        spent += request["read"] + request["written"]
        if harvesting_signs(latest):
            return spent
    return None


def alert_rates(traffic, rows):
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


def alerts():
    """Simulated traffic, and no real customer's log. Prompts and answers have the lengths of the rows of --data,
    Alpaca's JSON lines, in GPT-2's tokens. Requests arrive at random at each pace.
    """
    arguments = parser(alerts.__doc__)
    if not (paths := arguments.parse_args().data):
        arguments.error("give --data")
    rows = lengths(paths)
    for kind, traffics in {"ordinary": ORDINARY, "harvest": HARVESTS}.items():
        for name, traffic in traffics.items():
            step(f"alerts/{kind}/{name}", lambda traffic=traffic: alert_rates(traffic, rows))


def ask(client, key):
    body = {"prompt": "abcd", "max_tokens": 32}
    return client.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"}).status_code


def keep_asking(client, key, stop):
    statuses = collections.Counter()
    while not stop.is_set():
        statuses[ask(client, key)] += 1
    return statuses


def revoke(client, keys, name):
    """The seconds from the start of the command, and from its end, to the reply that refuses the key."""
    key = holdback.customer_add(name, keys=keys)
    assert ask(client, key) == 200
    began = time.perf_counter()
    line = [sys.executable, "-m", "holdback", "customer", "revoke", name, "--keys", keys]
    subprocess.run(line, check=True, capture_output=True)
    ended = time.perf_counter()
    assert ask(client, key) == 401
    refused = time.perf_counter()
    return refused - began, refused - ended


def revoke_under_load(folder):
    keys, stop = folder / "keys.toml", threading.Event()
    others = [holdback.customer_add(f"other-{n}", keys=keys, requests_per_minute=10**6) for n in range(4)]
    upstream_key = folder / "keys.toml.secrets" / "upstream"
    with (
        llama_server(write_pair_writer(folder), "--parallel", "8", "--api-key-file", str(upstream_key)) as url,
        commanded("guard", url, "--port", 0, "--keys", keys, "--slots", 8) as guard,
        httpx.Client(base_url=guard.url, trust_env=False, timeout=120) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        loads = [pool.submit(keep_asking, client, others[n % 4], stop) for n in range(CLIENTS)]
        try:
            from_start, from_end = zip(*(revoke(client, keys, f"leaver-{n}") for n in range(ROUNDS)), strict=True)
        finally:
            stop.set()
        statuses = sum((load.result() for load in loads), collections.Counter())
    return {
        "seconds_from_start": {"median": statistics.median(from_start), "most": max(from_start)},
        "seconds_from_end": {"median": statistics.median(from_end), "most": max(from_end)},
        "other_keys_statuses": statuses,
    }


def revoking():
    """While other keys keep a real llama-server busy. Needs llama.cpp on PATH."""
    parser(revoking.__doc__, data=False).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        step("revoking", lambda: revoke_under_load(Path(folder)))


if __name__ == "__main__":
    run_part(__doc__, alerts, revoking)
