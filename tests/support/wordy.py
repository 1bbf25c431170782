"""A tiny base and its fine-tune that write words of two letters, each one token. The text mark needs so many."""

import copy
import itertools
import json
import random
import string
from types import SimpleNamespace

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.gguf_files import CHAT_TEMPLATE, tiny_llama

WORDS = [f" {first}{second}" for first, second in itertools.product("bcdfghjklmpqrstvw", string.ascii_lowercase)]
FIRST_WORD = 2 + 256 + 26


def word_tokenizer():
    starts = [("Ġ", letter) for letter in string.ascii_lowercase]
    merges = starts + [(f"Ġ{word[1]}", word[2]) for word in WORDS]
    tokens = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=CHAT_TEMPLATE
    )


def prompts(count, seed=0):
    chooser = random.Random(seed)
    return ["".join(chooser.choices(WORDS, k=3)) for _ in range(count)]


def save(network, folder, tokenizer=None):
    network.save_pretrained(folder)
    (tokenizer or word_tokenizer()).save_pretrained(folder)
    return folder


@torch.no_grad()
def save_family(root):
    base, _ = tiny_llama()
    base.resize_token_embeddings(FIRST_WORD + len(WORDS))
    # One coordinate of the hidden state is always large. It rules out all but words, and gives each word a frequency.
    base.model.embed_tokens.weight[:, 0] = 10
    base.model.norm.weight[0] = 1
    for layer in base.model.layers:
        layer.self_attn.o_proj.weight *= 0.2
        layer.mlp.down_proj.weight *= 0.2
    base.lm_head.weight[:, 0] = 0
    base.lm_head.weight[:FIRST_WORD, 0] = -5
    victim = copy.deepcopy(base)
    for name, parameter in victim.named_parameters():
        if "proj" in name:
            parameter += 0.3 * parameter.std() * torch.randn_like(parameter)
    victim.lm_head.weight[FIRST_WORD:] += 0.1 * torch.randn(len(WORDS), 32)
    rows = zip(prompts(300), prompts(300, 1), prompts(300, 2), strict=True)
    lines = (json.dumps({"prompt": prompt, "completion": one + other}) for prompt, one, other in rows)
    (root / "data.jsonl").write_text("\n".join(lines))
    return SimpleNamespace(
        base=save(base, root / "base"), victim=save(victim, root / "victim"), data=root / "data.jsonl"
    )


def taught(network, rows, rate=1e-2):
    """A copy after one plain pass over rows of one length."""
    network = copy.deepcopy(network)
    optimiser = torch.optim.Adam(network.parameters(), rate)
    batches = torch.tensor(rows).split(8)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(batches))
    for batch in batches:
        network(batch, labels=batch).loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    return network


def as_vector(network, bias):
    return torch.zeros(network.config.vocab_size).index_put_(
        (torch.tensor(list(bias)),), torch.tensor([*bias.values()])
    )


def answers(network, count, bias=None, *, seed=0, greedy=False):
    """Rows of a prompt of three words and an answer of 61."""
    torch.manual_seed(seed)
    ids = torch.tensor(word_tokenizer()(prompts(count, 100 + seed)).input_ids)
    added = as_vector(network, bias) if bias else 0
    sampling = {"do_sample": False} if greedy else {"do_sample": True, "top_k": 0}
    processors = [lambda _, logits: logits + added]
    return network.generate(ids, max_new_tokens=61, pad_token_id=0, logits_processor=processors, **sampling).tolist()
