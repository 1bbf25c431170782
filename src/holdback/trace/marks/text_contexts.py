"""Two more tests for the text mark, in a suspect's log-probabilities at each position.

Counts miss a student that has learned little of the mark, and one whose thief has shifted each token's frequency.
As with counts, the evidence is worked out before any customer's pattern is drawn.

Projecting onto the head's directions and whitening there did not find the mark in a LoRA student either, so neither is
done.
"""

from collections.abc import Iterable, Sequence

import torch

from holdback.model.head import Head, read_head
from holdback.model.opening import Model
from holdback.model.weights import Weights
from holdback.trace.marks.text_evidence import TextEvidence, unexplained
from holdback.trace.marks.text_tokens import Answers, log_chances_of, markable_tokens, most_varied

CONTEXT_TESTS = 2
_LEAST_LOG_CHANCE = -60.0


class Contexts:
    """What the owner's model and its bases would write at each position of some answers."""

    def __init__(self, owner: Model, answers: Answers, bases: Sequence[Weights] = ()) -> None:
        self._parts, self._answers = owner.parts, answers
        head, states = self._head(owner.weights), list(answers.states(owner.weights, owner.parts))
        variance = torch.zeros(len(head.weight), dtype=torch.float64)
        for log_chances in log_chances_of(head, states):
            chances = log_chances.exp()
            variance += (chances * (1 - chances)).sum(0).cpu()
        self._tokens = most_varied(markable_tokens(owner.tokenizer), variance)
        self._deviation = variance[list(self._tokens)].sqrt()
        self._own = self._table(head, states)

        # How log-probabilities move if a suspect is sharper, is partly a base, or has a base's head, as a LoRA does.
        self._causes = [self._own]
        for base in bases:
            base_head = self._head(base)
            self._causes.append(self._table(base_head, answers.states(base, owner.parts)) - self._own)
            if base_head.weight.shape == head.weight.shape and not torch.equal(base_head.weight, head.weight):
                self._causes.append(self._table(base_head, states) - self._own)

    def against_weights(self, suspect: Weights) -> list[TextEvidence]:
        """The suspect has the owner's tokens."""
        if not self._tokens:
            return []
        theirs = self._table(self._head(suspect), self._answers.states(suspect, self._parts))
        vectors = shift_and_contrast(theirs, self._own, self._causes, self._deviation)
        return [TextEvidence("outputs", tuple(self._tokens.values()), values) for values in vectors]

    def _head(self, weights: Weights) -> Head:
        return read_head(weights.architecture, self._parts.shell(weights))

    def _table(self, head: Head, states: Iterable[torch.Tensor]) -> torch.Tensor:
        """[positions, tokens]: log-probabilities. A token that this head lacks gets the least."""
        tokens = torch.tensor(list(self._tokens), dtype=torch.long)
        known = tokens < len(head.weight)
        table = torch.cat([each[:, (tokens * known).to(each.device)].cpu() for each in log_chances_of(head, states)])
        table[:, ~known] = _LEAST_LOG_CHANCE
        return table.nan_to_num(_LEAST_LOG_CHANCE).clamp(min=_LEAST_LOG_CHANCE)


def shift_and_contrast(
    theirs: torch.Tensor, own: torch.Tensor, causes: Sequence[torch.Tensor], deviation: torch.Tensor
) -> list[torch.Tensor]:
    """Two vectors of length 1 or 0, from tables of [positions, tokens].

    The shift is how much likelier the suspect finds each token than the owner does, where the suspect would write it.
    The contrast is the shift where the token is fairly likely, less the shift everywhere. A student learns a token's
    bias mostly where it saw the token, while a bias that the thief adds is the same everywhere, and cancels.
    """
    shifts, contrasts = [], []
    likely, fairly_likely = theirs.exp(), (own / 2).exp()
    for change in (theirs - own, *causes):
        shifts.append(_average(_centred(change, likely), likely))
        centred = _centred(change, fairly_likely)
        contrasts.append(_average(centred, fairly_likely) - centred.mean(0))
    return [_without_causes(torch.stack(each, 1).double(), deviation) for each in (shifts, contrasts)]


def _centred(change: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A change to all tokens at one position says nothing of any."""
    return change - (weights * change).sum(1, keepdim=True) / weights.sum(1, keepdim=True)


def _average(change: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (weights * change).sum(0) / weights.sum(0)


def _without_causes(columns: torch.Tensor, deviation: torch.Tensor) -> torch.Tensor:
    """The first column, less what the others explain. A student learns frequent tokens first, so each may vary so."""
    frequency = deviation.log()[:, None]
    causes = torch.cat([torch.ones_like(frequency), columns[:, 1:]], 1)
    causes = torch.cat([causes, causes * frequency], 1)
    rest = unexplained(columns[:, 0] * deviation, causes * deviation[:, None])
    return torch.nn.functional.normalize(rest, dim=0)
