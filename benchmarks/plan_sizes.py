"""The cost to copy SmolLM2-Instruct at three sizes, with `--stream`: borrowing by prefix, and the boundary fit."""

from benchmarks.common import WORK, parser, run_measured, step


def plan(size, flags):
    model, base = f"HuggingFaceTB/SmolLM2-{size}-Instruct", f"HuggingFaceTB/SmolLM2-{size}"
    out = WORK / f"plan-sizes-{size}"
    seconds, peak, result = run_measured(
        "holdback", "plan", model, "--base", base, "--stream", "--json", "--out", out, *flags
    )

    def measures(attack):
        return {key: attack[key] for key in ("recovery", "stderr", "loss_recovery", "query_tokens")}

    return {
        "seconds": seconds,
        "peak_gib": peak,
        **{key: result[key] for key in ("private_layers", "decision", "tokens_read")},
        "curve": {len(point["layers"]): measures(point) for point in result["base_curve"]},
        **{each["name"]: measures(each) for each in (*result["copiers"], result["boundary_fit"]) if each},
    }


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("sizes", nargs="*", default=["135M", "360M", "1.7B"])
    options.add_argument("--samples", type=int, default=4)
    options.add_argument("--seeds", type=int, default=1)
    options.add_argument("--fit-tokens", type=int, default=2048)
    arguments = options.parse_args()
    words = ["--samples", arguments.samples, "--seeds", arguments.seeds, "--fit-tokens", arguments.fit_tokens]
    words += [word for source in arguments.data for word in ("--data", source)]
    for name in arguments.sizes:
        step(f"plan-sizes-{name}", lambda name=name: plan(name, words))
