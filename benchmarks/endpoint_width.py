"""The audit of SmolLM2-135M on llama-server: its width, and how busy it keeps the server beside a bare loop.

Requests go one at a time, so the server is idle while the client works with none in flight. Both are taken in
processor seconds. The bare loop sends a sample of the audit's own requests and reads the bytes, with no parsing.
"""

import time
from unittest import mock

import httpx
import psutil

import holdback
import holdback.auditing.server.run
from benchmarks.common import parser, step
from benchmarks.endpoint_models import SMOLLM2_BASE, UNLIMITED, gguf_of
from holdback.dialects.transport import Transport
from tests.support.llama_server import llama_server

SAMPLE_STRIDE = 12


def busy_share(function, overlaps=()):
    """`overlaps` fills with the client's processor seconds during which the server was working too."""
    (server,) = (child for child in psutil.Process().children() if child.name() == "llama-server")

    def clocks():
        return sum(server.cpu_times()[:2]), time.process_time(), time.perf_counter()

    before = clocks()
    value = function()
    served, own, wall = (now - then for now, then in zip(clocks(), before, strict=True))
    idle = own - sum(overlaps)
    return {"server": served, "client": own, "idle": idle, "wall": wall, "busy": served / (served + idle)}, value


def measure(kind):
    path, sent, overlaps, exchange = gguf_of(SMOLLM2_BASE, kind), [], [], Transport.exchange

    def noting(transport, route, body, risky=False, meanwhile=lambda: None):
        def timed():
            start = time.process_time()
            meanwhile()
            overlaps.append(time.process_time() - start)

        sent.append((route, body))
        return exchange(transport, route, body, risky=risky, meanwhile=timed)

    # Reading the weights is no part of keeping the server busy, so it is done first.
    served = holdback.auditing.server.run.open_served(str(path), mock.Mock(tokenizer=None), mock.Mock())
    with (
        llama_server(path) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
        mock.patch.object(Transport, "exchange", noting),
        mock.patch.object(holdback.auditing.server.run, "open_served", return_value=served),
    ):
        audit, result = busy_share(lambda: holdback.audit(url, weights=path, rate=UNLIMITED), overlaps)
        sample = [(route, body) for route, body in sent if body][::SAMPLE_STRIDE]
        bare, _ = busy_share(lambda: [client.post(route, content=body).status_code for route, body in sample])
    measured = result.server_findings.measurement
    return {
        "hidden_size": result.hidden_size,
        "gap": result.span.gap,
        "linear_error": result.linear_error,
        "channel": measured.channel,
        "table": [measured.prompts, measured.columns],
        "table_requests": measured.cost.requests,
        "requests": result.server_findings.traffic.requests,
        "audit": audit,
        "bare_loop": bare,
        "busy_ratio": audit["busy"] / bare["busy"],
    }


if __name__ == "__main__":
    arguments = parser(__doc__, data=False)
    arguments.add_argument("kinds", nargs="*", default=["Q8_0"])
    for kind in arguments.parse_args().kinds:
        step(f"endpoint-width-{kind}", lambda kind=kind: measure(kind))
