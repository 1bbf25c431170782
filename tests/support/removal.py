"""What a thief who has read the code can do to a student to remove a text mark. Each changes the network in place."""

import torch

from holdback.model.batches import make_batches
from holdback.model.replay import head_input

CPU = torch.device("cpu")
_FITTING_STEPS = 12


@torch.no_grad()
def states_in(network, rows, starts):
    """What the head gets before each token of the answers."""
    states = []
    for batch in make_batches(rows, CPU):
        first = torch.tensor([[starts[row]] for row in batch.rows])
        in_answer = batch.scored & (torch.arange(batch.ids.shape[1]) >= first - 1)
        states.append(head_input(network, batch.ids)[in_answer])
    return torch.cat(states)


@torch.no_grad()
def add_bias(network, states, bias):
    """The head has no bias of its own, so this goes along the direction in which its input is nearest to constant."""
    constant = torch.linalg.lstsq(states, torch.ones(len(states), 1), driver="gelsd").solution[:, 0]
    head = network.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight + torch.outer(bias, constant))
    network.config.tie_word_embeddings = False


def subtract_estimate(network, reference, rows, starts, mark, *, within_mark):
    bias = estimate(network, reference, rows, starts, mark, within_mark=within_mark)
    add_bias(network, states_in(network, rows, starts), bias)


@torch.no_grad()
def estimate(network, reference, rows, starts, mark, *, within_mark):
    """The bias that makes each marked token as frequent in these rows as `reference` would write it.

    With `within_mark`, no token is moved by more than the mark could have moved it.
    """
    states = states_in(network, rows, starts)
    logits = network.get_output_embeddings()(states)
    wanted = reference.get_output_embeddings()(states_in(reference, rows, starts)).softmax(-1).sum(0)
    limits = torch.zeros(len(wanted))
    for token in mark.tokens:
        limits[token.id] = min(2 * token.scale, mark.cap) if within_mark else torch.inf
    bias = torch.zeros(len(wanted))
    for _ in range(_FITTING_STEPS):
        bias = (bias + (wanted / (logits + bias).softmax(-1).sum(0)).log()).clamp(-limits, limits)
    return bias


def drown(network, rows, starts, mark, times):
    """Adds a pattern like the mark's, of the thief's own, at so many times its strength."""
    bias = torch.zeros(network.config.vocab_size)
    for token, value in mark.bias("the thief's secret", "thief").items():
        bias[token] = times * value
    add_bias(network, states_in(network, rows, starts), bias)
