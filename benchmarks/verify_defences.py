"""Each defence against its best attack, with the cost to copy, as a Markdown table. It resumes.

The victims are pythia-14m as tuned on --data, and SmolLM2-135M-Instruct. Each has layer 0 private and a public base.
"""

import os

import holdback
from benchmarks.common import PYTHIA_14M, SMOLLM2, WORK, parser
from benchmarks.finetunes import finetune
from holdback.reporting.attacks import recovery, tokens_to_copy
from holdback.reporting.formats import percent

DEFENCES = {
    "private layers alone": {},
    "permuted": {"defence": "permuted"},
    "rotated": {"defence": "rotated"},
    "noise at 0.1": {"defence": "noise", "strength": 0.1},
    "noise at 1": {"defence": "noise", "strength": 1.0},
    "marked": {"defence": "marked", "customer": "example"},
    "hardened": {},
}
HEADER = "Model | Defence | Honest KL | Verdict | Recovery with no query | Best attack | Recovery | Of the loss | \
Advantage | Tokens to 90% | Copies traced"


def row(name, model, base, defence, options):
    out = WORK / f"defences-{name}-{options['budget']}" / defence.replace(" ", "-")
    if defence == "hardened":
        if not ((hardened := out.with_name("hardening")) / "result.json").exists():
            holdback.harden(model, base=base, data=options["data"], private=0, out=hardened)
        model = hardened / "model"
    if not (out / "result.json").exists():
        holdback.verify(model, base=base, private=0, out=out, **DEFENCES[defence], **options)
    result = holdback.load_result(out)
    best, free = min(result.copiers, key=lambda attack: attack.divergence), result.copiers[0]
    traced = [any(record.found for record in attack.traces) for attack in result.copiers if attack.query_tokens]
    return [
        name,
        defence,
        f"{result.defence_cost.divergence:.2g}" if result.defence_cost else "0",
        result.verdict,
        recovery(free) if free.name == "align" else "n/a",
        best.name,
        recovery(best),
        percent(best.loss_recovery),
        percent(best.advantage),
        tokens_to_copy(best),
        f"{sum(traced)} of {len(traced)}" if best.traces else "",
    ]


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--model", action="append", choices=("pythia-14m", "SmolLM2"), help="default: both")
    options.add_argument("--defence", action="append", choices=DEFENCES, help="default: all")
    options.add_argument("--budget", type=int, default=100_000)
    for flag, kind in (("--attacks", str), ("--scoring-rows", int), ("--learning-rate", float)):
        options.add_argument(flag, type=kind, help="as for verify")
    shared = vars(options.parse_args())
    names, defences = shared.pop("model") or ("pythia-14m", "SmolLM2"), shared.pop("defence") or DEFENCES
    os.environ.setdefault("HOLDBACK_MARK_KEY", "a key for this benchmark, which protects nothing")
    print(f"| {HEADER} |\n{'|---' * (HEADER.count('|') + 1)}|")
    for name in names:
        model, base = SMOLLM2, SMOLLM2.removesuffix("-Instruct")
        if name == "pythia-14m":
            model, base = finetune("pythia-14m-full", shared["data"][0]) / "model", PYTHIA_14M
        for defence in defences:
            print(f"| {' | '.join(row(name, model, base, defence, shared))} |", flush=True)
