"""Whether stopping early gives the decision of a large fixed sample, on five real models."""

import holdback
from benchmarks.common import PYTHIA_14M, PYTHIA_70M, SMOLLM2, WORK, parser, step

MODELS = [PYTHIA_14M, PYTHIA_70M, "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", SMOLLM2]


def outcome(model, data, samples):
    out = WORK / f"plan-{model.split('/')[-1]}-{samples or 'default'}"
    result = holdback.plan(model, data=data, samples=samples, no_base=True, fit_tokens=0, out=out)
    return {
        "layers": result.private_layers,
        "decision": result.decision,
        "rows": result.rows_read,
        "victim": result.victim_loss,
        "full": result.full_score,
        "scores": [score.mean for score in result.scores],
    }


def compare(model, data, samples):
    early, fixed = outcome(model, data, None), outcome(model, data, samples)
    return {"same": early["layers"] == fixed["layers"], "early": early, "fixed": fixed}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--samples", type=int, default=1500)
    arguments = options.parse_args()
    for name in MODELS:
        step(f"plan-agreement-{name}", lambda name=name: compare(name, arguments.data, arguments.samples))
