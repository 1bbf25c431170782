"""Borrowing layer 0 from the base of SmolLM2-135M-Instruct: plain, and after it was permuted and then rotated."""

from benchmarks.common import SMOLLM2, parser, step, timed
from holdback.attacks.measures import gap_closed
from holdback.core.option_groups import LoadOptions
from holdback.data import load_corpus
from holdback.defences.obfuscation import Rotated
from holdback.model.alignment import align
from holdback.model.opening import open_model
from holdback.model.scoring import score_models, scored_tokens
from holdback.model.stitching import StitchedModel


def measure(data):
    victim = open_model(SMOLLM2, LoadOptions())
    base = open_model(SMOLLM2.removesuffix("-Instruct"), LoadOptions(), parts=victim.parts).weights
    rows = [each.ids for each in load_corpus(data, victim.tokenizer, rows=8, max_tokens=512, seed=0).examples]
    public, readable = Rotated((0,)).public(victim.weights), range(1, victim.architecture.depth)
    seconds_plain, _ = timed(lambda: align(victim.weights, base, readable))
    seconds, found = timed(lambda: align(public, base, readable))
    whole, start = StitchedModel.whole(victim.weights), StitchedModel.whole(base)
    models = {
        "plain": whole.replacing([0], base),
        "unaligned": public.filled_from(base),
        "aligned": public.filled_from(found.reference),
    }
    scores = score_models([start, *models.values()], rows, victim.parts, reference=whole)
    closed = {
        name: gap_closed(scores[model].divergence[None], scores[start].divergence[None], scored_tokens(rows))
        for name, model in models.items()
    }
    recoveries = {name: [each.mean, each.stderr] for name, each in closed.items()}
    return {**recoveries, "changes": found.changes, "seconds": seconds, "seconds_plain": seconds_plain}


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    step("plan-align", lambda: measure(arguments.data))
