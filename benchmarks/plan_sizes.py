"""The cost to copy SmolLM2-Instruct at three sizes, with `--stream`: with its base, and as if it had none."""

from benchmarks.common import WORK, parser, run_measured, step


def plan(size, name, flags):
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


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("sizes", nargs="*", default=["135M", "360M", "1.7B"])
    options.add_argument("--samples", type=int, default=8)
    options.add_argument("--seeds", type=int, default=1)
    arguments = options.parse_args()
    words = ["--samples", arguments.samples, "--seeds", arguments.seeds, "--max-tokens", 128]
    words += [word for source in arguments.data for word in ("--data", source)]
    for size in arguments.sizes:
        for name, flags in {"base": ["--base", f"HuggingFaceTB/SmolLM2-{size}"], "no-base": ["--no-base"]}.items():
            step(f"plan-sizes-{size}-{name}", lambda size=size, name=name, flags=flags: plan(size, name, words + flags))
