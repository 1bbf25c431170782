"""Each defence against its best attack, with the cost to copy, as a Markdown table. It resumes.

The victims are pythia-14m as tuned on --data, and SmolLM2-135M-Instruct, each with a public base, and are scored on
12 rows. A victim's defences share its queries and its baselines, as the sets of a `sweep` do. The budgets suit two
cores.
"""

import os

from benchmarks import harden as hardening
from benchmarks.common import PYTHIA_14M, SMOLLM2, WORK, parser
from benchmarks.finetunes import finetune
from holdback.attacks.attack import ATTACKS
from holdback.core.progress import Progress
from holdback.core.run import Run
from holdback.core.words import layer_ranges, percent
from holdback.decide.engine.evaluation import Evaluation
from holdback.decide.engine.release import Release
from holdback.decide.engine.testbed import open_testbed
from holdback.decide.verify.options import VerifyOptions
from holdback.decide.verify.report import recovery, tokens_to_copy
from holdback.defences.defence import DEFENCES
from holdback.reports import load_result

STRENGTHS = [("private", None), ("permuted", None), ("rotated", None), ("noise", 0.1), ("noise", 1.0), ("marked", None)]
BUDGETS = {"pythia-14m": 12_500, "SmolLM2": 4000, "finetune": 25_000}
SUITES = {"pythia-14m": "align,boundary-relative,boundary,relative", "SmolLM2": "align,boundary-relative"}
HEADER = (
    "Model | Private | Defence | Honest KL | Verdict | With no query | Best attack | KL | Recovery | Of the loss | \
Advantage | Tokens to 90% | Copies traced"
)


class ReleaseByStrength(Release):
    @property
    def folder(self):
        return f"{super().folder}-{self.defence.strength}"


def trials(name, model, base, data, budget, wanted):
    """`wanted` holds each trial's private layers, defence, strength and attacks."""
    flags = {"private": "0", "base": base, "data": data, "budget": budget, "scoring_rows": 12, "max_tokens": 128}
    flags["batch_tokens"] = 512 if budget > 10_000 else 256
    run = Run(WORK / f"defences-{name}-{budget}", Progress(shown=True))
    with run.claimed(), open_testbed("verify", VerifyOptions.of({"model": model, **flags}), run) as testbed:
        testbed.commit(testbed.defence((0,)))
        with Evaluation(testbed, budget) as evaluation:
            for layers, kind, strength, attacks in wanted:
                defence = DEFENCES[kind](layers, strength, customer="example")
                defence.prepare(testbed.victim, [example.ids for example in testbed.texts.for_queries[:32]])
                suite = [ATTACKS[each]() for each in attacks.split(",")]
                yield evaluation.trial(ReleaseByStrength(testbed, defence), suite)


def row(name, trial, defence=None):
    best, free = min(trial.attacks, key=lambda attack: attack.divergence), trial.attacks[0]
    traced = [any(record.found for record in attack.traces) for attack in trial.attacks if attack.query_tokens]
    cells = [
        name,
        layer_ranges(trial.layers),
        defence or trial.defence or "none",
        f"{trial.defence_cost.divergence:.2g}" if trial.defence_cost else "0",
        trial.verdict,
        recovery(free) if free.name == "align" else "",
        best.name,
        f"{best.divergence:.2g}",
        recovery(best),
        percent(best.loss_recovery),
        percent(best.advantage),
        tokens_to_copy(best),
        f"{sum(traced)} of {len(traced)}" if best.traces else "",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def table(name, data, budget, attacks):
    if name == "pythia-14m":
        model, base, harden = finetune("pythia-14m-full", data) / "model", PYTHIA_14M, hardening.pythia
    else:
        model, base, harden = SMOLLM2, SMOLLM2.removesuffix("-Instruct"), hardening.instruct
    wanted = [((0,), kind, strength, attacks) for kind, strength in STRENGTHS]
    for trial in trials(name, model, base, data, budget, wanted):
        row(name, trial)
    hardened = harden(data)
    wanted = [(load_result(hardened.parent).private_layers, "private", None, "align,boundary-relative")]
    for trial in trials(f"{name}-hardened", hardened, base, data, budget, wanted):
        row(name, trial, "hardened")


def from_random_layers(data, budget):
    """`finetune` against one private layer and against two. It needs more steps than the attacks from the base."""
    wanted = [(layers, "private", None, "finetune") for layers in ((0,), (0, 1))]
    for trial in trials("SmolLM2", SMOLLM2, SMOLLM2.removesuffix("-Instruct"), data, budget, wanted):
        row("SmolLM2", trial)


def main():
    options = parser(__doc__)
    options.add_argument("models", nargs="*", default=list(BUDGETS), help=", ".join(BUDGETS))
    options.add_argument("--budget", type=int, help="as for verify")
    options.add_argument("--attacks", help="as for verify, with align first")
    given = options.parse_args()
    os.environ.setdefault("HOLDBACK_MARK_KEY", "a key for this benchmark, which protects nothing")
    print(f"| {HEADER} |\n{'|---' * (HEADER.count('|') + 1)}|")
    for name in given.models:
        if name == "finetune":
            from_random_layers(given.data[0], given.budget or BUDGETS[name])
        else:
            table(name, given.data[0], given.budget or BUDGETS[name], given.attacks or SUITES[name])


if __name__ == "__main__":
    main()
