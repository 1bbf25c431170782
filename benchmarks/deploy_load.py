"""`serve` under load on loopback: 16 clients, an abusive key, and connections that never read.

The clients speak the wire and run no model, so the server is all that is measured. Each load stops by itself.
"""

import asyncio
import contextlib
import json
import socket
import statistics
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import torch

import holdback
from benchmarks.common import SMOLLM2, parser, step
from holdback.ship.bundles import read_manifest
from holdback.ship.halves.caches import transcribe
from holdback.ship.serve import wire
from tests.guard.servers import commanded

KEYS = [f"benchmark-key-{number:04}" for number in range(16)]
HONEST, ABUSIVE = KEYS[:2]


class Server:
    def __init__(self, process, split_id):
        self.process, self.port, self.split_id = psutil.Process(process.pid), httpx.URL(process.url).port, split_id

    def request(self, key, body, route=wire.STATES_ROUTE, conversation=None):
        headers = {"host": "127.0.0.1", "authorization": f"Bearer {key}", wire.SPLIT_HEADER: self.split_id}
        headers |= {"content-length": len(body)} | ({wire.CONVERSATION_HEADER: conversation} if conversation else {})
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {route} HTTP/1.1\r\n{lines}\r\n".encode() + body

    def conversation(self, key, number):
        """A prompt of 9 to 24 tokens, then 48 steps of one."""
        prompt = 9 + number % 16
        whole = transcribe(random_ids(1, prompt + 48), torch.ones(1, prompt + 48), torch.arange(prompt + 48)[None])
        parts = [(prompt, 0), *((at + 1, at) for at in range(prompt, prompt + 48))]
        bodies = (wire.encode_request(wire.StatesRequest.continuing(whole[:, :stop], start)) for stop, start in parts)
        return [self.request(key, body, conversation=f"c{number}") for body in bodies]

    def rows(self, key, rows, length):
        return [self.request(key, wire.encode_request(wire.StatesRequest(transcribe(random_ids(rows, length)))))]

    def completion(self, key, **fields):
        return [self.request(key, json.dumps({"temperature": 1, **fields}).encode(), "/v1/completions")]

    async def repeat(self, requests, times):
        """Without `times` the caller is abusive, and asks again at once whatever the answer."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            while True:
                for request in requests:
                    began = time.perf_counter()
                    writer.write(request)
                    head = await reader.readuntil(b"\r\n\r\n")
                    await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
                    if times is not None:
                        assert head.startswith(b"HTTP/1.1 200"), head
                        times.append(time.perf_counter() - began)

    def load(self, clients, seconds, beside=()):
        """The time of each request that `clients` finished, and the server's processor seconds."""

        async def run():
            tasks = [asyncio.create_task(self.repeat(requests, None)) for requests in beside]
            await asyncio.sleep(1 if beside else 0)
            times, before = [], self.seconds()
            tasks += [asyncio.create_task(self.repeat(requests, times)) for requests in clients]
            for failed in (await asyncio.wait(tasks, timeout=seconds, return_when="FIRST_EXCEPTION"))[0]:
                failed.result()
            return times, self.seconds() - before

        return asyncio.run(run())

    def seconds(self):
        return sum(self.process.cpu_times()[:2])

    def settle(self, seconds):
        deadline, last = time.monotonic() + seconds, -1
        while time.monotonic() < deadline and self.seconds() - last > 0.02:
            last = self.seconds()
            time.sleep(0.3)


def random_ids(rows, length):
    return torch.randint(100, 20_000, (rows, length))


def throughput(server, seconds):
    loads = {"one": KEYS[:1], "16_on_one_key": KEYS[:1] * 16, "16_keys": KEYS}
    server.load([server.conversation(HONEST, 0)], 0.5)
    figures = {}
    for name, keys in loads.items():
        times, spent = server.load([server.conversation(key, number) for number, key in enumerate(keys)], seconds)
        figures[name] = {"per_second": len(times) / seconds, "per_processor_second": len(times) / spent}
    return figures


def slowdown(server, honest, abuses, seconds):
    """The honest key's mean time for a request beside each abuse, over its time alone. None if it got no answer."""
    alone = statistics.mean(server.load([honest], seconds)[0])
    figures = {"seconds_alone": alone}
    for name, abuse in abuses.items():
        server.settle(5)
        times, _ = server.load([honest], seconds, abuse)
        figures[name] = statistics.mean(times) / alone if times else None
    return figures


def unread_mib(server, connections=150):
    """Each asks for 1,024 tokens' states, and reads nothing."""
    server.load([server.rows(ABUSIVE, 4, 256)], 0.5)
    server.settle(5)
    before = server.process.memory_info().rss
    with contextlib.ExitStack() as stack:
        for _ in range(connections):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect(("127.0.0.1", server.port))
            connection.sendall(server.rows(ABUSIVE, 4, 256)[0])
            time.sleep(0.01)
        server.settle(25)
        return (server.process.memory_info().rss - before) / 2**20


@contextlib.contextmanager
def started(home, *flags):
    words = ["serve", home / "private", "--keys", home / "keys.toml", "--device", "cpu", "--port", 0, *flags]
    with commanded(*words) as process:
        yield Server(process, read_manifest(home / "private" / "holdback.json").split_id)


def measure_split(home, seconds):
    with started(home, "--accept-leak") as server:
        figures = {"requests": throughput(server, seconds), "unread_mib": unread_mib(server)}
        server.settle(5)
        abuses = {
            "100_conversations": [server.conversation(ABUSIVE, number) for number in range(100)],
            "300_connections": [server.rows(ABUSIVE, 1, 1)] * 300,
            "64_prompts_of_16": [server.rows(ABUSIVE, 1, 16)] * 64,
            "8_largest_requests": [server.rows(ABUSIVE, 64, 512)] * 8,
        }
        return figures | {"slowdown": slowdown(server, server.conversation(HONEST, 0), abuses, seconds)}


def measure_whole(home, seconds):
    with started(home, "--whole") as server:
        honest = server.completion(HONEST, prompt="The capital of France is", temperature=0, max_tokens=4)
        server.load([honest], 1)
        abuses = {
            "long_answers": [server.completion(ABUSIVE, prompt="hello", n=64, max_tokens=500)] * 8,
            "long_prompts": [server.completion(ABUSIVE, prompt=random_ids(1, 8000)[0].tolist())] * 8,
        }
        return slowdown(server, honest, abuses, 2 * seconds)


if __name__ == "__main__":
    command = parser(__doc__, data=False)
    command.add_argument("--private", default="0")
    command.add_argument("--only", choices=["split", "whole"])
    command.add_argument("--seconds", type=float, default=3)
    arguments = command.parse_args()
    private, seconds = arguments.private, arguments.seconds
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        holdback.split(SMOLLM2, private=private, no_base=True, accept_leak=True, device="cpu", out=home)
        (home / "keys.toml").write_text("".join(f'[{key}]\nkey = "{key}"\nquota = 1_000_000_000\n' for key in KEYS))
        measures = {
            "split": lambda: measure_split(home, seconds),
            "whole": lambda: measure_whole(home, seconds),
        }
        for name in [arguments.only] if arguments.only else measures:
            step(f"serve-load-{name}-{private}", measures[name])
