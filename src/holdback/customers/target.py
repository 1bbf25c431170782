"""What the owner's own adapter is taught to write at each position, within a bound that no customer can pass.

The text mark is a bias on words. An adapter that writes many words at rates that the customer knows shows the bias on
each, and they can then take it out of a copy. It could do so after any trigger, so the bound holds at every position,
whatever the prompts are: most words are held at the odds that the owner's model gives them.

A bound on entropy would not do. A choice among a few words shows their bias just as well, and so does one sure word
that the new adapter cannot learn to foresee.
"""

from dataclasses import dataclass, replace

import torch

from holdback.guarding.text_mark import MOST_TOKENS
from holdback.model.head import Head
from holdback.training.objectives import VocabularySample

LIKELY = 0.05
"""A word is not held where the owner's model gives it this chance among words."""
FREE_SHARE = 0.05
"""Of as many words as a mark can have, this share is held nowhere. They are for the customer's own terms."""
_TINY = 1e-30


@dataclass(frozen=True)
class Target:
    """`states` hold, side by side, what the head gets in the owner's model, the base, and the tuned base."""

    own: Head
    public: Head
    words: torch.Tensor
    """For each token, whether it could carry the text mark."""
    bounded: torch.Tensor
    """For each token, whether it is a word that is not free."""
    scale: float = 1.0
    weights: torch.Tensor | float = 1.0
    """In a sample of the vocabulary, how many tokens each one stands for."""

    def chances(self, states: torch.Tensor) -> torch.Tensor:
        """The customer says how often a held word comes, and the owner's model says which.

        What they ask for beyond those words' usual total goes to all words, as the owner's model would share it.
        """
        asked, usual = self._asked_and_usual(states)
        held = self._held(usual)
        asked_total = (asked * held).sum(1, keepdim=True)
        usual_total = (usual * held).sum(1, keepdim=True)
        share = (asked_total / usual_total.clamp(min=_TINY)).clamp(max=1)
        left_over = (asked_total - usual_total).clamp(min=0)
        return torch.where(held, share * usual, asked) + left_over * usual

    def asked(self, states: torch.Tensor) -> torch.Tensor:
        """The chances with no bound."""
        return self._asked_and_usual(states)[0]

    def excess(self, states: torch.Tensor) -> torch.Tensor:
        """For each token, how much more of it is asked for than it may get, over all of these positions."""
        asked, usual = self._asked_and_usual(states)
        return ((asked - usual).clamp(min=0) * self._held(usual)).sum(0)

    def with_free_words(self, excess: torch.Tensor) -> "Target":
        """Frees the words that the bound takes most from."""
        count = round(FREE_SHARE * min(MOST_TOKENS, int(self.words.sum())))
        return replace(self, bounded=self.words.index_fill(0, excess.topk(count).indices, False))

    def over(self, sample: VocabularySample) -> "Target":
        return replace(
            self,
            own=sample.of(self.own),
            public=sample.of(self.public),
            words=self.words[sample.ids],
            bounded=self.bounded[sample.ids],
            weights=sample.log_weights.exp(),
        )

    def _asked_and_usual(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The chances that the customer asks for, and those of the owner's model if it had to write a word.

        Their adapter moves some of the base's chance to other tokens. Those tokens get as much here. The rest is the
        owner's model, less what their adapter lowers. A sum of both models' changes to the logits would count twice
        what both have learnt, such as the form of an answer.
        """
        heads = (self.own, self.public, self.public)
        own, base, tuned = (
            head.logits(some).log_softmax(-1) for head, some in zip(heads, states.chunk(3, 1), strict=True)
        )
        raised = (tuned.exp() - base.exp()).clamp(min=0)
        rest = (own + (tuned - base).clamp(max=0)).softmax(-1)
        asked = raised + (1 - raised.sum(1, keepdim=True)).clamp(min=0) * rest
        usual = own.masked_fill(~self.words, torch.finfo(own.dtype).min).softmax(-1)
        return torch.lerp(own.exp(), asked, self.scale), usual

    def _held(self, usual: torch.Tensor) -> torch.Tensor:
        """The words that are neither free nor likely."""
        return self.bounded & (usual < LIKELY * self.weights)
