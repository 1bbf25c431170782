"""`plan`: its time, the cost to copy at three sizes, and alignment."""

import functools
import shutil

from benchmarks.common import SMOLLM2, WORK, parser, run_measured, run_part, step, timed
from holdback.attacks.measures import gap_closed
from holdback.core.option_groups import LoadOptions
from holdback.data import load_corpus
from holdback.defences.obfuscation import Rotated
from holdback.model.alignment import align
from holdback.model.opening import open_model
from holdback.model.scoring import score_models, scored_tokens
from holdback.model.stitching import StitchedModel


def timed_plan(model, data):
    shutil.rmtree(out := WORK / "plan-speed", ignore_errors=True)
    flags = [word for source in data for word in ("--data", source)]
    seconds, peak, result = run_measured("holdback", "plan", model, "--json", "--out", out, *flags)
    return {
        "seconds": seconds,
        "peak_gib": peak,
        **{key: result[key] for key in ("private_layers", "decision", "rows_read", "tokens_read")},
        "score": result["scores"][0]["mean"],
        "recoveries": {each["name"]: each["recovery"] for each in result["attacks"]},
    }


def speed():
    """The README's `plan`, in a process of its own, from start to finish."""
    options = parser(speed.__doc__)
    options.add_argument("models", nargs="*", default=[SMOLLM2])
    arguments = options.parse_args()
    for name in arguments.models:
        step(f"plan-speed-{name}", lambda name=name: timed_plan(name, arguments.data))


def streamed_plan(size, name, flags):
    model, out = f"HuggingFaceTB/SmolLM2-{size}-Instruct", WORK / f"plan-sizes-{size}-{name}"
    seconds, peak, result = run_measured("holdback", "plan", model, "--stream", "--json", "--out", out, *flags)

    def measures(attack):
        return {key: attack[key] for key in ("recovery", "stderr", "loss_recovery", "query_tokens")}

    return {
        "seconds": seconds,
        "peak_gib": peak,
        **{key: result[key] for key in ("private_layers", "decision", "tokens_read")},
        "curve": {len(point["layers"]): measures(point) for point in result["base_curve"]},
        **{each["name"]: measures(each) for each in (*result["attacks"], result["boundary_fit"]) if each},
    }


def sizes():
    """The cost to copy SmolLM2-Instruct at three sizes, with `--stream`: with its base, and as if it had none."""
    options = parser(sizes.__doc__)
    options.add_argument("sizes", nargs="*", default=["135M", "360M", "1.7B"])
    options.add_argument("--samples", type=int, default=8)
    options.add_argument("--seeds", type=int, default=1)
    arguments = options.parse_args()
    words = ["--samples", arguments.samples, "--seeds", arguments.seeds, "--max-tokens", 128]
    words += [word for source in arguments.data for word in ("--data", source)]
    for size in arguments.sizes:
        for name, flags in {"base": ["--base", f"HuggingFaceTB/SmolLM2-{size}"], "no-base": ["--no-base"]}.items():
            step(f"plan-sizes-{size}-{name}", functools.partial(streamed_plan, size, name, words + flags))


def aligned_recoveries(data):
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


def alignment():
    """Borrowing layer 0 from the base of SmolLM2-135M-Instruct: plain, and after it was permuted and then rotated."""
    arguments = parser(alignment.__doc__).parse_args()
    step("plan-align", lambda: aligned_recoveries(arguments.data))


if __name__ == "__main__":
    run_part(__doc__, speed, sizes, alignment)
