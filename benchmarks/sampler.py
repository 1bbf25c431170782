"""What a logit costs without log-probabilities: through the sampler, and through schemas."""

import functools
import itertools
import json
import math
import string
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import httpx
import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

import holdback
from benchmarks.common import SMOLLM2, parser, run_part, step
from benchmarks.endpoint_models import gguf_of
from holdback.auditing.server.choice_probes import SCHEMAS
from holdback.auditing.server.sampler_probe import HALVINGS, SamplerSearch
from holdback.auditing.server.session import Server
from holdback.dialects.openai import CHAT_TOOL
from holdback.dialects.replies import Failed
from holdback.ship.serve import app
from tests.deployment.deployed import served
from tests.support.gguf_files import saved_both_ways, tiny_llama
from tests.support.llama_server import llama_server
from tests.support.ollama_server import ollama_server
from tests.support.surveys import generating
from tests.support.tool_calling import WITHOUT_DEFS, write_tool_caller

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


def searches():
    """Bits of precision and requests per logit through the sampler, on real servers with no guard.

    Bits are −log₂ of the mean absolute error. On SmolLM2 in Q8_0 the truth is the list of llama-server itself, and on
    the tiny random model it is the checkpoint's logits. `llama-server`, `llama-quantize` and `ollama` must be on PATH.

    The last two steps are for a server that draws afresh each time, where only truncation is left to search.
    """
    parser(searches.__doc__, data=False).parse_args()
    step("endpoint-sampler-tiny", on_the_tiny_model)
    step("endpoint-sampler-llama.cpp", on_llama_cpp)
    step("endpoint-sampler-fresh-draws", with_fresh_draws)
    step("endpoint-sampler-truncation", whole_vocabulary)


ERROR = 0.01
TEMPERATURES = np.array([0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2])[:, None]
QUESTIONS = ["Name a city.", "What is 17 times 3?", "Describe a cat as JSON.", "Who wrote Emma?", "Give me a recipe."]


def plain(logits, share):
    """One run of samples serves every token, so the run that covers `share` of them is divided among those."""
    information = softmax(logits / TEMPERATURES, axis=1) / TEMPERATURES**2
    return 1 / (ERROR**2 * np.quantile(information, 1 - share, axis=1).max() * share * len(logits))


def fixed_layout(logits, prefixes, share):
    """A required key that spells the token. It competes with its own prefixes, and the best is its reference."""
    costs = []
    for token, rivals in prefixes.items():
        scaled = logits[[token, *rivals]] / TEMPERATURES
        chances = scaled - logsumexp(scaled, axis=1, keepdims=True)
        information = np.exp(-np.logaddexp(-chances[:, :1], -chances[:, 1:])) / TEMPERATURES**2
        costs.append(1 / (ERROR**2 * information.max()))
    return mean_of_cheapest(costs, share)


def enum(logits, share):
    """Greedy answers sort the vocabulary, and then each token competes with its neighbour."""
    chance = expit(np.diff(np.sort(logits)) / TEMPERATURES)
    information = (chance * (1 - chance) / TEMPERATURES**2).max(0)
    return math.log2(len(logits)) + mean_of_cheapest(1 / (ERROR**2 * information), share)


def mean_of_cheapest(costs, share):
    return np.sort(costs)[: int(share * len(costs))].mean()


def schema_costs():
    tokenizer, model = AutoTokenizer.from_pretrained(SMOLLM2), AutoModelForCausalLM.from_pretrained(SMOLLM2).float()
    ids = tokenizer.get_vocab()
    drawn = np.random.default_rng(0).choice(sorted(text for text in ids if len(text) > 1), 2000, replace=False)
    prefixes = {ids[text]: [ids[text[:end]] for end in range(1, len(text)) if text[:end] in ids] for text in drawn}
    costs = {share: [] for share in (0.5, 0.9)}
    for question in QUESTIONS:
        turn = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True) + '{"'
        with torch.no_grad():
            logits = model(**tokenizer(text, return_tensors="pt")).logits[0, -1].double().numpy()
        for share, rows in costs.items():
            rows.append((plain(logits, share), fixed_layout(logits, prefixes, share), enum(logits, share)))
    return {
        f"samples_per_logit_for_{share:.0%}_of_tokens": dict(
            zip(("plain", "fixed_layout", "enum"), np.median(rows, axis=0).round().tolist(), strict=True)
        )
        for share, rows in costs.items()
    }


class ToolCustomer:
    """Sends only ordinary requests: no forced call, no log-probabilities, and temperatures in hundredths."""

    def __init__(self, http):
        self.http, self.requests = http, 0

    def ask(self, texts, temperature, **fields):
        self.requests += 1
        body = {"messages": [{"role": "user", "content": "Call a."}], "max_tokens": 40, "temperature": temperature}
        body |= {"top_k": 0, "top_p": 1, "min_p": 0, "seed": self.requests}
        body |= CHAT_TOOL.spell(SCHEMAS["an enum under $defs"](texts))
        return self.http.post("/v1/chat/completions", json=body | fields).json()["choices"][0]

    def pick(self, texts, temperature):
        """None if the reply has no whole call."""
        try:
            return json.loads(self.ask(texts, temperature)["message"]["tool_calls"][0]["function"]["arguments"])["a"]
        except (KeyError, ValueError):
            return None


def read_by_tool(customer, texts, samples):
    """Greedy answers sort the tokens. Samples then set each against later ones, and a Bradley-Terry fit joins those."""
    order = sorted(texts, key=functools.cmp_to_key(lambda a, b: -1 if customer.pick([a, b], 0) == a else 1))
    games = []
    for distance, temperature in ((1, 0.05), (3, 0.15), (9, 0.4)):
        for pair in list(zip(order, order[distance:], strict=False)) * samples:
            if (winner := customer.pick(pair, temperature)) in pair:
                loser = pair[1] if winner == pair[0] else pair[0]
                games.append((texts.index(winner), texts.index(loser), temperature))
    winners, losers, temperatures = map(np.array, zip(*games, strict=True))

    def loss(logits):
        steps = np.diff(logits[[texts.index(text) for text in order]])
        prior = (steps**2).sum() + 1e3 * (steps.clip(0) ** 2).sum()
        return np.logaddexp(0, (logits[losers] - logits[winners]) / temperatures).sum() + prior

    return minimize(loss, np.zeros(len(texts))).x


def tool_on_llama_cpp():
    """The truth is the server's own whole list at the argument's position."""
    texts = list(string.ascii_letters + string.digits)
    with tempfile.TemporaryDirectory() as folder:
        file = write_tool_caller(Path(folder) / "tiny.gguf", WITHOUT_DEFS)
        with llama_server(file) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
            positions = ToolCustomer(http).ask(["7"], 0, logprobs=True, top_logprobs=1000)["logprobs"]["content"]
            listed = next(position for position in positions if position["token"] == "7")["top_logprobs"]
            values = {entry["token"]: entry["logprob"] for entry in listed}
            truth = np.array([values[text] for text in texts])
            read = read_by_tool(customer := ToolCustomer(http), texts, samples=6)
    error = float(np.std(read - truth))
    # The call's first token takes nearly all of this model's probability, so it is left out of plain sampling.
    others = np.array([entry["logprob"] for entry in listed[1:]])
    return {
        "logits": len(texts),
        "their_spread": float(truth.std()),
        "error": error,
        "requests_per_logit": customer.requests / len(texts),
        "plain_samples_per_logit_at_that_error": float(plain(others, 0.9) * (ERROR / error) ** 2),
    }


def schemas():
    """What structured output saves an attacker: the samples that one logit of SmolLM2-135M-Instruct costs.

    Each figure is the Cramér-Rao bound for a standard error of 0.01, at the best temperature that the guard passes.
    The last step reads logits through a tool's schema on a real `llama-server`, which must be on PATH.
    """
    parser(schemas.__doc__, data=False).parse_args()
    step("guard-schemas", schema_costs)
    step("guard-schemas-llama.cpp", tool_on_llama_cpp)


if __name__ == "__main__":
    run_part(__doc__, searches, schemas)
