"""Bits of precision and requests per logit through the sampler, on real servers with no guard.

Bits are −log₂ of the mean absolute error. On SmolLM2 in Q8_0 the truth is the list of llama-server itself, and on the
tiny random model it is the checkpoint's logits. `llama-server`, `llama-quantize` and `ollama` must be on PATH.

The last two steps are for a server that draws afresh each time, where only truncation is left to search.
"""

import itertools
import math
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import holdback
from benchmarks.common import SMOLLM2, parser, step
from benchmarks.endpoint_models import gguf_of
from holdback.auditing.server.sampler_probe import HALVINGS, SamplerSearch
from holdback.auditing.server.session import Server
from holdback.dialects.replies import Failed
from holdback.ship.serve import app
from tests.deployment.deployed import served
from tests.support.gguf_files import saved_both_ways, tiny_llama
from tests.support.llama_server import llama_server
from tests.support.ollama_server import ollama_server
from tests.support.surveys import generating

RANKS = range(10, 200, 20)
FRESH_RANKS, COUNTED = range(2, 9), 160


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


def bisect(is_past, low, high, halvings, snap=float):
    for _ in range(halvings):
        middle = snap((low + high) / 2)
        low, high = (low, middle) if is_past(middle) else (middle, high)
    return (low + high) / 2


class FreshDraws:
    """Ways to read how far the token of a rank lies below the largest logit, with no draw used twice."""

    def __init__(self, caller):
        self.caller, self.draws = caller, itertools.count()
        for index in itertools.count():
            self.prompt = caller.server.prompt(index)
            with suppress(Failed, IndexError):
                self.listed = caller.ask(self.prompt, {"logprobs": FRESH_RANKS[-1]}).positions[0].listed
                if all(entry.name and entry.name.isascii() for entry in self.listed):
                    break
        self.texts = [entry.name.decode() for entry in self.listed]

    def true_gap(self, rank):
        return self.listed[0].logprob - self.listed[rank - 1].logprob

    def answer(self, temperature, **settings):
        try:
            return self.caller.ask(self.prompt, settings, temperature=temperature, draw=next(self.draws)).text
        except Failed:
            return None

    def by_xtc(self, rank):
        """A greedy answer is the least likely token whose probability is over the threshold."""

        def is_reached(depth):
            return self.answer(0, xtc_probability=1, xtc_threshold=math.exp(-depth)) not in self.texts[: rank - 1]

        return bisect(is_reached, 0, 24, HALVINGS) + self.listed[0].logprob

    def by_min_p(self, rank):
        """`top_k` makes the token come often, and `min_p`, in hundredths, is raised until it never does."""

        def is_cut(min_p):
            return all(self.answer(2, top_k=rank, min_p=min_p) != self.texts[rank - 1] for _ in range(8 * rank))

        return -math.log(bisect(is_cut, 0, 1, 7, lambda value: round(value, 2)))

    def by_counting(self, rank):
        answers = [self.answer(1, top_k=rank) for _ in range(COUNTED)]
        return math.log((answers.count(self.texts[0]) + 0.5) / (answers.count(self.texts[rank - 1]) + 0.5))


def with_fresh_draws():
    with tempfile.TemporaryDirectory() as folder:
        file = saved_both_ways(Path(folder), 32).file
        with llama_server(file) as url, generating(url, "/v1/completions") as generator:
            reader, transport = FreshDraws(generator.caller), generator.caller.server.client.transport
            found = {}
            for read in (reader.by_xtc, reader.by_min_p, reader.by_counting):
                before = transport.spent
                errors = [read(rank) - reader.true_gap(rank) for rank in FRESH_RANKS]
                found[read.__name__] = {
                    "error": float(np.sqrt(np.mean(np.square(errors)))),
                    "requests": (transport.spent - before) / len(errors),
                }
    return found


def ladder(gaps, error, count):
    """Samples a logit for the `count` likeliest tokens, at temperature 2, if a cut can be put at any known depth.

    At each rung of a ladder of cuts, enough samples are taken to see the last token that is kept three times on
    average. The highest rung at which a token is seen then gives its logit to 0.37 rungs.
    """
    cuts = np.arange(gaps[count - 1], 0, -error / 0.37)
    weights = np.cumsum(np.exp(-gaps / 2))[np.searchsorted(gaps, cuts, side="right") - 1]
    return float((3 * weights * np.exp(cuts / 2)).sum() / count)


def counting(gaps, error, count):
    """The same with no cut, by the Cramér-Rao bound, at the best temperature up to 2."""
    temperatures = np.linspace(0.5, 2, 16)
    samples = [each**2 * np.exp((gaps[count - 1] - gaps) / each).sum() / error**2 for each in temperatures]
    return float(min(samples) / count)


def whole_vocabulary():
    """From SmolLM2's logits after 16 of the audit's prompts: the median over prompts, and the least."""
    tokenizer, model = AutoTokenizer.from_pretrained(SMOLLM2), AutoModelForCausalLM.from_pretrained(SMOLLM2).float()
    found = {}
    for index in range(16):
        with torch.no_grad():
            ids = tokenizer(Server(None, None, 0).prompt(index), return_tensors="pt")
            logits = model(**ids).logits[0, -1].double().numpy()
        gaps = np.sort(logits.max() - logits)
        for share, error, cost in itertools.product((0.1, 0.5, 0.9), (0.1, 0.01), (ladder, counting)):
            costs = found.setdefault(f"{cost.__name__}, {share:.0%} of tokens, to {error}", [])
            costs.append(cost(gaps, error, int(share * len(gaps))))
    return {name: [round(np.median(costs)), round(min(costs))] for name, costs in found.items()}


if __name__ == "__main__":
    parser(__doc__, data=False).parse_args()
    step("endpoint-sampler-tiny", on_the_tiny_model)
    step("endpoint-sampler-llama.cpp", on_llama_cpp)
    step("endpoint-sampler-fresh-draws", with_fresh_draws)
    step("endpoint-sampler-truncation", whole_vocabulary)
