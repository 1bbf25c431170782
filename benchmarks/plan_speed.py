"""`plan` beside a plain loop that reloads the model and swaps in the same random layers.

The loop gets holdback's own length-sorted batches and matrix kernels, so that none of the gain comes from those.
"""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import holdback
from benchmarks.common import PYTHIA_70M, SMOLLM2, parser, step, timed
from holdback.evaluation.planning.resilience import Resilience
from holdback.inputs import open_victim, read_corpus
from holdback.model.batches import make_batches
from holdback.model.matmul import fast_matmul
from holdback.run.progress import SILENT
from holdback.settings.plan import PlanSettings

SEEDS = range(3)


def prepare(model, data, count):
    settings = PlanSettings(model=model, data=tuple(data), device="cpu")
    victim = open_victim(settings, SILENT)
    return victim, [example.ids for example in read_corpus(settings, victim, rows=count).examples]


@torch.no_grad()
def loop_score(victim, batches, length, seed):
    """The loss with the first `length` layers random or, for None, of a wholly fresh model."""
    architecture = victim.architecture
    network = AutoModelForCausalLM.from_pretrained(victim.source.folder, dtype=torch.float32).eval()
    if length is None:
        shell = architecture.fresh_shell(seed).state_dict()
        network.load_state_dict({name: value for name, value in shell.items() if not value.is_meta}, strict=False)
    for index in range(length or architecture.depth):
        architecture.layers(network)[index] = architecture.fresh_layer(seed, index)
    total = tokens = 0
    for batch in batches:
        labels = batch.ids.masked_fill(~batch.real, -100)
        with fast_matmul(architecture.device):
            loss = network(batch.ids, attention_mask=batch.real.long(), labels=labels, use_cache=False).loss
        total, tokens = total + float(loss) * int(batch.scored.sum()), tokens + int(batch.scored.sum())
    return total / tokens


def curve(data, count):
    victim, rows = prepare(SMOLLM2, data, count)
    prefixes = [tuple(range(length)) for length in range(1, victim.architecture.depth + 1)]
    batches = make_batches(rows, torch.device("cpu"))

    def ours():
        resilience = Resilience(prepare(SMOLLM2, data, count)[0], rows, [0], None, SILENT)
        resilience.measure(prefixes, len(rows))
        return [resilience.losses(prefix).sum() / resilience.tokens.sum() for prefix in prefixes]

    loop_seconds, expected = timed(lambda: [loop_score(victim, batches, len(prefix), 0) for prefix in prefixes])
    seconds, found = timed(ours)
    return {
        "tokens": sum(map(len, rows)),
        "loop_seconds": loop_seconds,
        "seconds": seconds,
        "speed_up": loop_seconds / seconds,
        "largest_difference": float(np.abs(np.subtract(found, expected)).max()),
    }


def decision(data):
    victim, rows = prepare(PYTHIA_70M, data, 1500)
    batches = make_batches(rows, torch.device("cpu"))

    def loop():
        full = np.mean([loop_score(victim, batches, None, seed) for seed in SEEDS])
        for length in range(1, victim.architecture.depth + 1):
            score = np.mean([loop_score(victim, batches, length, seed) for seed in SEEDS])
            if score >= 0.8 * full:
                break
        return {"loop_layers": length, "loop_score": score, "loop_full": full}

    seconds, result = timed(lambda: holdback.plan(PYTHIA_70M, data=data, device="cpu"))
    loop_seconds, expected = timed(loop)
    figures = {"layers": result.private_layers, "rows_read": result.rows_read, "score": result.scores[0].mean}
    return {**expected, **figures, "loop_seconds": loop_seconds, "seconds": seconds, "speed_up": loop_seconds / seconds}


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    step("plan-curve", lambda: curve(arguments.data, 10))
    step("plan-decision", lambda: decision(arguments.data))
