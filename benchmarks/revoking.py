"""How soon `guard` stops a revoked key while other keys keep a real llama-server busy. Needs llama.cpp on PATH."""

import collections
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

import holdback
from benchmarks.common import parser, step
from tests.guard.models import write_pair_writer
from tests.guard.servers import commanded
from tests.support.llama_server import llama_server

CLIENTS, ROUNDS = 16, 10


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


def measure(folder):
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


def main():
    parser(__doc__, data=False).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        step("revoking", lambda: measure(Path(folder)))


if __name__ == "__main__":
    main()
