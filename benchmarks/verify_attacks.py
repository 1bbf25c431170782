"""How far each attack gets on real models. SmolLM2 takes hours on a CPU and minutes on a GPU."""

import holdback
from benchmarks.common import PYTHIA_14M, SMOLLM2, WORK, parser, step

FIRST = {"private": 0, "budget": 102_000}
RUNS = {
    "pythia-first-layer": (PYTHIA_14M, FIRST),
    "pythia-last-layer": (PYTHIA_14M, {**FIRST, "private": "last", "attacks": "frozen,finetune"}),
    "pythia-paper-rate": (PYTHIA_14M, {**FIRST, "attacks": "finetune", "learning_rate": 2e-5}),
    "pythia-fully-private": (PYTHIA_14M, {**FIRST, "private": "everything"}),
    "pythia-search": (PYTHIA_14M, {"search": True, "budget": 102_000}),
    "pythia-search-hosted": (PYTHIA_14M, {"search": True, "budget": 102_000, "deployment": "hosted"}),
    "smollm2": (SMOLLM2, {"private": 0, "budget": 200_000, "attacks": "boundary,boundary-relative,relative,finetune"}),
}


def figures(name, data):
    model, options = RUNS[name]
    result = holdback.verify(model, data=data, dtype="float32", out=WORK / f"verify-{name}", **options)
    attacks = {
        attack.name: {
            "verdict": attack.verdict,
            "recovery": attack.recovery,
            "advantage": attack.advantage,
            "divergence": attack.curve[-1].divergence,
            "baseline_divergence": attack.curve[-1].baseline_divergence,
            "tokens_to_copy": attack.tokens_to_copy,
        }
        for attack in result.attacks
    }
    return {"verdict": result.verdict, "layers": result.private_layers, "device": result.model.device, **attacks}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--run", action="append", choices=RUNS, help="default: all")
    arguments = options.parse_args()
    for name in arguments.run or RUNS:
        step(f"verify-{name}", lambda name=name: figures(name, arguments.data))
