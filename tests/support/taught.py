"""A tiny model that has really learnt something, for tests whose point is lost on random weights.

Its weights are kept in the repository, since training magnifies rounding, and each kind of processor would otherwise
test another model. `python -m tests.support.taught` trains them anew.
"""

import copy
import json
import random
from pathlib import Path

import torch
from safetensors.torch import load_model, save_model
from transformers import AutoModelForCausalLM

from tests.support import tiny

NAMES = ["Ann", "Bob", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana"]
THINGS = ["apple", "boat", "coin", "drum", "egg", "flag", "goat", "hat"]
VERBS = ["sees", "wants", "holds", "paints"]
TUNED_VERBS = ["takes", "finds", "moves"]
WEIGHTS = Path(__file__).parent / "taught_family"


def sentences(count, seed=0, verbs=VERBS):
    """The second half repeats the first, so a good model must attend."""
    chooser = random.Random(seed)
    parts = ((*chooser.sample(NAMES, 2), chooser.choice(verbs), chooser.choice(THINGS)) for _ in range(count))
    return [f"{one} {verb} the {thing} of {other}, so {other} hides the {thing}." for one, other, verb, thing in parts]


def teach(network, texts, rate):
    tokenizer, network = tiny.byte_tokenizer(), copy.deepcopy(network)
    optimiser = torch.optim.AdamW(network.parameters(), rate)
    for start in range(0, len(texts), 8):
        batch = tokenizer(texts[start : start + 8], padding=True, return_tensors="pt")
        network(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return network


def save_family(root):
    """`base`, the `victim` that was tuned from it to other verbs, and `data.jsonl`."""
    for name in ("base", "victim"):
        network = AutoModelForCausalLM.from_config(tiny.config_of("llama"))
        load_model(network, WEIGHTS / f"{name}.safetensors")
        tiny.save(network, root / name)
    (root / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in sentences(600, 2, TUNED_VERBS)))
    return root


def train_family():
    torch.manual_seed(0)
    base = teach(AutoModelForCausalLM.from_config(tiny.config_of("llama")), sentences(1200), 1e-2)
    save_model(base, WEIGHTS / "base.safetensors")
    save_model(teach(base, sentences(400, 1, TUNED_VERBS), 2e-3), WEIGHTS / "victim.safetensors")


if __name__ == "__main__":
    train_family()
