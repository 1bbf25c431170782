"""`plan`: its time, and the cost to copy at three sizes."""

import functools
import shutil

from benchmarks.common import SMOLLM2, WORK, parser, run_measured, run_part, step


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


if __name__ == "__main__":
    run_part(__doc__, speed, sizes)
