"""What structured output saves a attack: the samples that one logit costs, from SmolLM2-135M-Instruct's real logits.

Each figure is the Cramér-Rao bound for a standard error of 0.01, at the best temperature that the guard passes.
The last step reads logits through a tool's schema on a real `llama-server`, which must be on PATH.
"""

import functools
import json
import math
import string
import tempfile
from pathlib import Path

import httpx
import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import SMOLLM2, step
from holdback.auditing.server.choice_probes import SCHEMAS
from holdback.dialects.openai import CHAT_TOOL
from tests.support.llama_server import llama_server
from tests.support.tool_calling import WITHOUT_DEFS, write_tool_caller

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


def measure():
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


def on_llama_cpp():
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


if __name__ == "__main__":
    step("guard-schemas", measure)
    step("guard-schemas-llama.cpp", on_llama_cpp)
