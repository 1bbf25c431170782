"""Distillation as anyone would write it with transformers, and its score from whole distributions."""

import copy
import random

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import get_linear_schedule_with_warmup

from holdback.core.cache import Cache
from holdback.decide.distillation.answers import Answer, within_quota

BATCH_ROWS = 4
IGNORED = -100


def cached_answers(cache, scoring_rows, kind="sampled"):
    """The answers that the one run in this cache scored on, and those that it paid for."""
    (folder,) = cache.path.glob(f"*/{kind}/answers")
    answers = []
    while batch := Cache(folder, cache.run_folder).read(f"from-{len(answers)}", list[Answer]):
        answers += batch
    return answers[:scoring_rows], answers[scoring_rows:]


def train(start, answers, tokens, rate):
    """A copy of `start`, trained whole for one pass over the text of the answers that so many tokens pay for."""
    answers = within_quota(answers, tokens)
    random.Random(0).shuffle(answers)
    network = copy.deepcopy(start).eval()
    optimiser = torch.optim.AdamW(network.parameters(), rate, fused=True)
    batches = [answers[first : first + BATCH_ROWS] for first in range(0, len(answers), BATCH_ROWS)]
    schedule = get_linear_schedule_with_warmup(optimiser, len(batches) // 10, len(batches))
    for batch in batches:
        ids = pad_sequence([torch.tensor(each.prompt + each.ids) for each in batch], batch_first=True)
        labels = [torch.tensor((IGNORED,) * len(each.prompt) + each.ids) for each in batch]
        network(input_ids=ids, labels=pad_sequence(labels, batch_first=True, padding_value=IGNORED)).loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    return network


@torch.no_grad()
def log_probabilities(network, answers):
    """Before each token of each answer, as [tokens, vocabulary]."""
    network.eval()
    rows = (torch.tensor([each.prompt + each.ids[:-1]]) for each in answers)
    logits = [network(input_ids=row).logits[0, -len(each.ids) :] for row, each in zip(rows, answers, strict=True)]
    return torch.cat(logits).log_softmax(-1)


def divergence(wanted, own):
    return float((wanted.exp() * (wanted - own)).sum(-1).mean())


def recovery_of(teacher, start, scoring):
    """A function from a student to the share of KL(teacher ‖ start) that it closes."""
    wanted = log_probabilities(teacher, scoring)
    gap = divergence(wanted, log_probabilities(start, scoring))
    return lambda student: 1 - divergence(wanted, log_probabilities(student, scoring)) / gap
