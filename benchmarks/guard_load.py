"""`guard` under load, before a real llama-server with SmolLM2-135M-Instruct in Q8_0. Needs llama.cpp on PATH."""

import contextlib
import functools
import http.client
import json
import os
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.common import SMOLLM2, WORK, parser, step
from holdback.guarding.text_mark import MOST_TOKENS, MarkedToken, TextMark
from tests.guard.servers import commanded, write_keys
from tests.support.llama_server import llama_server

KEYS = {name: f"{name}-0123456789abcdef" for name in ("modest", "abusive")}


def model_file():
    if not (path := WORK / "smol-Q8_0.gguf").exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from tests.support.gguf_files import quantise, write_gguf

        WORK.mkdir(parents=True, exist_ok=True)
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2), AutoTokenizer.from_pretrained(SMOLLM2)
        quantise(whole := write_gguf(*model, WORK / "smol.gguf"), "Q8_0")
        whole.unlink()
    return path


def keys():
    WORK.mkdir(parents=True, exist_ok=True)
    return "--keys", write_keys(WORK, dict.fromkeys(KEYS, "quota = 100_000_000"))


def mark():
    """A mark costs by its size alone, so this one is on the tokenizer's first 1,000 words."""
    if not (folder := WORK / "guard-mark").exists():
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
        texts = {token: tokenizer.decode([token]) for token in range(256, 4 * MOST_TOKENS)}
        words = [MarkedToken(token, text, 0.3) for token, text in texts.items() if text.strip(" ").isalpha()]
        folder.mkdir(parents=True)
        tokens = tuple(words[:MOST_TOKENS])
        TextMark(model=SMOLLM2, vocabulary_size=len(tokenizer), kl=0.02, cap=1.0, tokens=tokens).write(folder)
    os.environ["HOLDBACK_MARK_KEY"] = "a secret of the benchmark"
    return "--mark", folder


@contextlib.contextmanager
def servers(slots, *flags):
    """Yields the server's and the guard's address, each with its process."""
    with llama_server(model_file(), "--parallel", str(slots), "--ctx-size", str(256 * slots)) as url:
        (server,) = psutil.Process().children()
        with commanded("guard", url, "--port", 0, *flags) as guard:
            yield (url, server), (guard.url, psutil.Process(guard.pid))


def ask(url, tokens, key=KEYS["modest"], route="/v1/completions", **fields):
    """The seconds that one answer takes. The connection is new, which is also llama.cpp's best case."""
    prompt = "The old lighthouse"
    body = {"messages": [{"role": "user", "content": prompt}]} if "chat" in route else {"prompt": prompt}
    body |= {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, **fields}
    began = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)) as connection:
        connection.request("POST", route, json.dumps(body), {"authorization": f"Bearer {key}"})
        reply = connection.getresponse()
        content = reply.read()
    assert reply.status == 200, content
    return time.perf_counter() - began


def spent(process):
    return sum(process.cpu_times()[:2])


def busy(process):
    """The seconds for which its main thread has run or waited for a core (Linux)."""
    return sum(map(int, Path(f"/proc/{process.pid}/schedstat").read_text().split()[:2])) / 1e9


def interleaved(sides, work, rounds):
    """Each side's rounds, in seconds: by the clock, of the server's and the guard's processor, and of a busy server."""
    (direct, server), (guarded, guard) = sides
    seen = {direct: [], guarded: []}
    for number in range(rounds):
        for url in (direct, guarded)[:: -1 if number % 2 else 1]:
            before = time.perf_counter(), spent(server), spent(guard), busy(server)
            work(url)
            after = time.perf_counter(), spent(server), spent(guard), busy(server)
            seen[url].append([end - start for start, end in zip(before, after, strict=True)])
    return seen[direct], seen[guarded]


def throughput(clients, tokens, rounds):
    """Streams from the chat route. The direct side has no bias, so what the mark costs the server counts too."""
    requests = max(clients, 4)
    with servers(16, *keys(), *mark(), "--slots", 16) as sides, ThreadPoolExecutor(clients) as pool:
        work = functools.partial(ask, tokens=tokens, route="/v1/chat/completions", stream=True)
        for url, _ in sides:
            list(pool.map(functools.partial(work, tokens=2), [url] * clients))
        direct, guarded = interleaved(sides, lambda url: list(pool.map(work, [url] * requests)), rounds)
    pairs = list(zip(direct, guarded, strict=True))
    clock, server, guard, working = map(sum, zip(*guarded, strict=True))
    return {
        "direct_tokens_per_processor_second": requests * tokens / statistics.median(each[1] for each in direct),
        "share_by_clock": [theirs[0] / ours[0] for theirs, ours in pairs],
        # As if the guard and the server shared one core.
        "share_by_processor_time": [theirs[1] / (ours[1] + ours[2]) for theirs, ours in pairs],
        # Other load disturbs the clock. A guard that held requests back would still show as an idle server.
        "server_busy_direct": sum(each[3] for each in direct) / sum(each[0] for each in direct),
        "server_busy_guarded": working / clock,
        "guards_part_of_processor_time": guard / (server + guard),
        "guard_ms_per_request": 1000 * guard / (requests * rounds),
    }


def bursts(rounds=30):
    with servers(4) as sides, ThreadPoolExecutor(16) as pool:
        ask(sides[1][0], 1)
        direct, guarded = interleaved(sides, lambda url: list(pool.map(ask, [url] * 16, [1] * 16)), rounds)
    seconds = {"direct": [each[0] for each in direct], "guarded": [each[0] for each in guarded]}
    figures = {side: {"median": statistics.median(times), "max": max(times)} for side, times in seconds.items()}
    return figures | {"guard_ms_per_request": 1000 * sum(each[2] for each in guarded) / (16 * rounds)}


def stalled_uploads(count=200, mib=15):
    head = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % (mib * 2**20 + 1)
    with servers(4) as (_, (url, guard)), contextlib.ExitStack() as open_ones:
        ask(url, 1)
        resident = {0: guard.memory_info().rss / 2**20}
        for number in range(1, count + 1):
            connection = open_ones.enter_context(socket.create_connection(("127.0.0.1", int(url.split(":")[2])), 30))
            connection.sendall(head + b" " * (mib * 2**20))
            if number in (10, 30, 100, count):
                resident[number] = guard.memory_info().rss / 2**20
        return {"resident_mib_by_uploads": resident, "seconds_of_a_request_meanwhile": ask(url, 1)}


def abuse(keyed, prompts, clients, asks):
    """How much longer a modest caller waits while `clients` of another key ask without pause, for at most a minute."""
    with servers(4, *(keys() if keyed else [])) as (_, (url, _)):

        def modest():
            return statistics.median(ask(url, 16) for _ in range(asks))

        def flood():
            while not done.is_set() and time.monotonic() < deadline:
                ask(url, 16, KEYS["abusive"], prompt=[f"Chapter {number}" for number in range(prompts)])

        before, done, deadline = modest(), threading.Event(), time.monotonic() + 60
        with ThreadPoolExecutor(clients) as pool:
            floods = [pool.submit(flood) for _ in range(clients)]
            time.sleep(1)
            during = modest()
            done.set()
            for each in floods:
                each.result()
        alone = (before + modest()) / 2
    return {"seconds_alone": alone, "seconds_beside_abuse": during, "slowdown": during / alone}


if __name__ == "__main__":
    command = parser(__doc__, data=False)
    command.add_argument("--rounds", type=int, default=4)
    rounds = command.parse_args().rounds
    step("guard-bursts", bursts)
    step("guard-stalled-uploads", stalled_uploads)
    step("guard-abuse-no-keys", lambda: abuse(False, 1, 32, 3))
    step("guard-abuse-many-requests", lambda: abuse(True, 1, 32, 7))
    step("guard-abuse-many-prompts", lambda: abuse(True, 16, 1, 7))
    step("guard-clients-1", lambda: throughput(1, 32, rounds))
    step("guard-clients-16", lambda: throughput(16, 32, rounds))
