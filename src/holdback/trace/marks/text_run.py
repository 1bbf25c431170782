"""`mark --text`: choosing the tokens of the text mark, and its strength for a budget in KL.

It takes the tokens with the largest v = Σ p(1 − p) over sampled answers, and scales each one's bias by v^(−1/4), as far
as the worst of some trial keys stays within the budget.
"""

from collections.abc import Sequence

import torch

from holdback.core.errors import InputError
from holdback.core.results import Versions
from holdback.core.run import Run
from holdback.guarding.text_mark import FILE_NAME, VERSION, MarkedToken, TextMark
from holdback.model.inputs import open_victim, read_corpus
from holdback.model.opening import Model
from holdback.trace.marks.patterns import calibrate
from holdback.trace.marks.result import TextMarkResult
from holdback.trace.marks.sampling import sample_answers
from holdback.trace.marks.text_tokens import Answers, expected_counts, markable_tokens, most_varied
from holdback.trace.options import MarkOptions
from holdback.training.queries import prompt_of

CAP = 1.0
"""Two tokens' odds change by at most e² against each other, and by e against one that must be exact."""
_ANSWER_TOKENS = 4096
FEWEST_TOKENS = 64
"""z is at most the root of the number of marked tokens."""
_TRIED_KEYS = 100
_NO_SECRET = "calibration"


def mark_text(options: MarkOptions, run: Run) -> TextMarkResult:
    folder = run.folder("mark")
    model = open_victim(options.model, options.loading.with_base(options.base), options.data, run.progress)
    corpus = read_corpus(options.data, model, seed=options.seed, rows=_ANSWER_TOKENS, token_limit=4 * _ANSWER_TOKENS)
    prompts = [prompt_of(example) for example in corpus.examples]
    answers = sample_answers(model, prompts, _ANSWER_TOKENS, options.seed, run.progress)
    run.progress.note(f"Finding the strength that a KL of {options.budget:g} allows")
    costs = _Costs(model, answers, options.budget)
    found = calibrate(lambda strength: max(costs.of(strength)), costs.guess, options.budget, least=0.95)
    mark, divergences = costs.mark(found.strength), costs.of(found.strength)
    mark.write(folder)
    return TextMarkResult(
        command=options.command("mark"),
        versions=Versions.installed(),
        not_tried=(
            "other prompts and temperatures: the KL was measured on answers to the rows listed here, at temperature 1",
            "tasks: no benchmark score or tool call was measured with the mark on",
        ),
        settings=options.settings(),
        model=model.summary,
        file=FILE_NAME,
        mark_version=VERSION,
        marked_tokens=len(mark.tokens),
        cap=CAP,
        divergence=sum(divergences) / len(divergences),
        largest_divergence=max(divergences),
        tried_keys=len(divergences),
        scored_tokens=len(answers.tokens),
        data=corpus.summaries,
    )


class _Costs:
    """The KL of any strength for many keys, from the marked tokens' chances alone."""

    def __init__(self, model: Model, answers: Answers, budget: float) -> None:
        self._model, self._budget = model, budget
        variance = expected_counts(model.weights, model.parts, answers).variance
        self._tokens = most_varied(markable_tokens(model.tokenizer), variance)
        if len(self._tokens) < FEWEST_TOKENS:
            raise InputError(
                f"{model.source.name} writes only {len(self._tokens)} different tokens that can be marked, which is "
                "too few to name a key",
                "A text mark needs a tokenizer of words or their pieces. For whole copies, use `mark --customer`.",
            )
        ids = list(self._tokens)
        self._chances = torch.cat(
            [each[:, ids].exp().cpu() for each in answers.log_chances(model.weights, model.parts)]
        )
        variance = variance[ids] / len(self._chances)
        # A token's cost is its variance times its bias squared. This shares the cost between frequent and rare tokens.
        self._shape = variance**-0.25
        self.guess = float((2 * budget / variance.sqrt().sum()).sqrt())

    def mark(self, strength: float) -> TextMark:
        scales: Sequence[float] = (strength * self._shape).clamp(max=CAP).tolist()
        return TextMark(
            model=self._model.source.name,
            vocabulary_size=self._model.architecture.vocabulary_size,
            kl=self._budget,
            cap=CAP,
            tokens=tuple(
                MarkedToken(token, text, float(f"{scale:.4g}"))
                for (token, text), scale in zip(self._tokens.items(), scales, strict=True)
            ),
        )

    def of(self, strength: float) -> list[float]:
        mark = self.mark(strength)
        biases = torch.tensor([list(mark.bias(_NO_SECRET, str(key)).values()) for key in range(_TRIED_KEYS)]).T
        divergences = torch.log1p(self._chances @ biases.expm1()) - self._chances @ biases
        return divergences.mean(0).tolist()
