"""What structured output saves a copier: the samples that one logit costs, from SmolLM2-135M-Instruct's real logits.

Each figure is the Cramér-Rao bound for a standard error of 0.01, at the best temperature that the guard passes.
"""

import math

import numpy as np
import torch
from scipy.special import expit, logsumexp, softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import SMOLLM2, step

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


if __name__ == "__main__":
    step("guard-schemas", measure)
