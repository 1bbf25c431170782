"""Bits of precision and requests per logit through the sampler, on real servers with no guard.

Bits are −log₂ of the mean absolute error. On SmolLM2 in Q8_0 the truth is the list of llama-server itself, and on the
tiny random model it is the checkpoint's logits. `llama-server`, `llama-quantize` and `ollama` must be on PATH.
"""

import math
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import holdback
from benchmarks.common import SMOLLM2, parser, step
from benchmarks.endpoint_models import gguf_of
from holdback.deployment.serve import app
from holdback.servers.sampler_probe import HALVINGS, SamplerSearch
from tests.deployment.deployed import served
from tests.support.gguf_files import saved_both_ways, tiny_llama
from tests.support.llama_server import llama_server
from tests.support.ollama_server import ollama_server
from tests.support.surveys import generating

RANKS = range(10, 200, 20)


def figures(url, route, numbers, gaps_of):
    """`gaps_of` gives, for a caller, each token's distance below the largest logit by its text."""
    found = {}
    for halvings in (HALVINGS, 18):
        with generating(url, route) as generator:
            caller = generator.caller
            search, gaps = SamplerSearch(caller, halvings=halvings), gaps_of(caller)
            transport, errors, requests = caller.server.client.transport, [], 0
            for number in numbers:
                before = transport.spent
                if logit := search.read(0, number):
                    errors.append(abs(logit.gap - gaps[logit.text]))
                    requests += transport.spent - before
        found[f"{search.field}, {halvings} halvings"] = {
            "bits": -math.log2(np.mean(errors)),
            "requests": requests / len(errors),
            "logits": f"{len(errors)} of {len(numbers)}",
        }
    return found


def listed_gaps(caller):
    listed = caller.ask(caller.server.prompt(0), {"logprobs": 1000}).positions[0].listed
    return {each.name.decode(errors="replace"): listed[0].logprob - each.logprob for each in listed[::-1] if each.name}


def tiny_gaps(caller):
    network, tokenizer = tiny_llama()
    with torch.no_grad():
        logits = network(**tokenizer(caller.server.prompt(0), return_tensors="pt")).logits[0, -1]
    return {tokenizer.decode(token): float(logits.max() - logit) for token, logit in enumerate(logits)}


def on_llama_cpp():
    with llama_server(gguf_of(SMOLLM2, "Q8_0")) as url:
        return figures(url, "/v1/completions", RANKS, listed_gaps)


def on_the_tiny_model():
    with tempfile.TemporaryDirectory() as folder:
        model = saved_both_ways(Path(folder), 32)
        with ollama_server(model.file) as url:
            found = {
                "Ollama /api/generate": figures(url, "/api/generate", RANKS, tiny_gaps),
                "Ollama /v1/completions": figures(url, "/v1/completions", range(2, 12), tiny_gaps),
            }
        holdback.split(model.checkpoint, private="0", device="cpu", out=(halves := Path(folder) / "halves"))
        with mock.patch.object(app, "GuardMiddleware", lambda inner, _: inner), served(halves, whole=True) as url:
            return found | {"serve --whole": figures(url, "/v1/completions", range(1, 13), tiny_gaps)}


if __name__ == "__main__":
    parser(__doc__, data=False).parse_args()
    step("endpoint-sampler-tiny", on_the_tiny_model)
    step("endpoint-sampler-llama.cpp", on_llama_cpp)
