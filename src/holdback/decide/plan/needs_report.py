"""A plan's advice by need, in words for someone who sells the model and does not train it."""

from holdback.core.report import Steps, Table
from holdback.core.words import percent
from holdback.decide.assessment import Deployment
from holdback.decide.attack_results import COPIED
from holdback.decide.plan.options import OWN_SERVER, PROMPTS_FILE
from holdback.decide.plan.result import CopyCost, Need, PlanResult, Prerequisite, Recommendation
from holdback.decide.price_report import dollars

_NEEDS: dict[Need | None, str] = {
    "answers": "Answers from the model",
    "tuning": "To train it further on their own hardware",
    "premises": "To run all of it on their own premises",
}
_THEY_GET: dict[Deployment, str] = {
    "api": "A key to your server, and no files",
    "split": "The later part of the model. The first part stays on your server, which they call",
    "whole": "The whole model, with a hidden mark of their own",
}
_SOURCES = {"answers": "training another model on the answers", "hidden-states": "recording what your server sends"}
_PREREQUISITES: dict[Prerequisite, str] = {
    "prompts": f"Put some hundreds of prompts like your customers' in `{PROMPTS_FILE}`.",
    "server": f"The guard stands before your own llama.cpp or vLLM, at {OWN_SERVER}. Without one, put `holdback serve "
    "MODEL --port 8081` with the same `--keys` and `--mark` in its place. `check` calls with the key in "
    "`HOLDBACK_API_KEY`.",
}
_SPLIT = (
    "Harden the model and split it. They can then tune its later layers, but send you every token, and can copy the "
    "rest from what your server sends. Hardening loses part of the fine-tune. The second plan prints the next steps."
)
_REMARKS: dict[Deployment, str] = {
    "api": "`customer add` prints the customer's key. The command that serves runs until you stop it.",
    "split": "Hand over the split's `public/` folder alone, and the key that `customer add` prints. `--accept-leak` "
    "states that you know a customer can copy the rest.",
    "whole": "`customer add` makes the secret that marks are drawn from. Hand over the `model/` folder alone.",
}


def needs_table(plan: PlanResult) -> Table:
    return Table(
        title="What to give each kind of customer",
        header=("They need", "Give them", "A copy would cost them", "Could you trace it to them?"),
        rows=[
            (_NEEDS[each.need], f"{_they_get(each)} (`{each.deployment}`)", _cost(each.cost), _trace(each))
            for each in _chosen_first(plan)
        ],
        note="A token is about three quarters of a word. A measured cost is what one attack paid, and a better one may "
        "pay less. The plan tests no mark; `holdback match` looks for one in a suspect.",
        prose=True,
    )


def steps_by_need(plan: PlanResult) -> list[Steps]:
    steps = []
    for each in _chosen_first(plan):
        # The headline has given the reason for the chosen one.
        why = [] if each.need == plan.settings.need else [f"{each.advice} {each.reason}"]
        how = " ".join([_remark(each), *(_PREREQUISITES[name] for name in each.requires)])
        title = f"{_NEEDS[each.need]} (--need {each.need})"
        steps.append(Steps(title=title, before=[*why, how], commands=[each.command, *each.then]))
        if each.fallback:
            steps.append(Steps(title="If that keeps too little of their gain", before=[_SPLIT], commands=each.fallback))
    return steps


def _they_get(advice: Recommendation) -> str:
    if advice.ground == "tune-at-home":
        return "A key to your server, which adds what they tuned on the public base"
    return _THEY_GET[advice.deployment]


def _remark(advice: Recommendation) -> str:
    if advice.ground == "tune-at-home":
        return (
            "The first command is the customer's, with their own rows in place of yours. `customer add` tests their "
            "adapter and prints their key. `serve` runs until you stop it."
        )
    return _REMARKS[advice.deployment]


def _chosen_first(plan: PlanResult) -> list[Recommendation]:
    return sorted(plan.recommendations, key=lambda each: each.need != plan.settings.need)


def _cost(cost: CopyCost | None) -> str:
    if cost is None:
        return "Not measured"
    if cost.source == "weights":
        return "Nothing: they have the files"
    if cost.tokens is None or cost.recovery is None:
        return f"Not measured. They can copy it by {_SOURCES[cost.source]}"
    share = percent(max(0, cost.recovery))
    money = "" if cost.dollars is None else f" ({dollars(cost.dollars)})"
    bought = f"{cost.tokens:,} tokens of requests{money} gave a {share} copy"
    return bought if cost.recovery >= COPIED else f"{bought}, and more may give a better one"


def _trace(advice: Recommendation) -> str:
    if advice.traced_by == "weight-mark":
        return "Yes, by the mark in the files, but not a new model that they train on its answers"
    if advice.traced_by == "boundary-mark":
        return "Yes, if it is made from what your server sends, which is marked. A poor copy may lose the mark"
    if advice.traced_by == "text-mark":
        return "Sometimes, by the mark in their answers. A small or cheap copy can escape it, and a thief can remove it"
    return "No: this model has too few different tokens to carry a mark in its answers"
