"""For each thing that a customer may need: the deployment, its commands, the cost of a copy, and what traces one."""

import re
import shlex
from dataclasses import replace

from holdback.core.codec import Settings
from holdback.core.option_groups import LoadOptions
from holdback.core.options import Options, command_line
from holdback.core.words import layer_ranges, name_layers
from holdback.data.options import DataOptions
from holdback.decide.plan.decision import best_student, cheapest_leak
from holdback.decide.plan.options import EXAMPLE_CUSTOMERS, KEYS_FILE, OWN_SERVER, PROMPTS_FILE
from holdback.decide.plan.result import CopyCost, Ground, PlanBase, PlanResult, Recommendation

_GUARD = "http://127.0.0.1:8081/v1"
"""Where `guard` listens by default."""
_TUNER = EXAMPLE_CUSTOMERS["tuning"]
_ENOUGH_ROWS = 64
"""With fewer, `harden` does better on text that it samples from the model."""


def recommend(plan: PlanResult) -> tuple[Recommendation, ...]:
    return (_for_answers(plan), _for_tuning(plan), _for_premises(plan))


def _for_answers(plan: PlanResult, customer: str = EXAMPLE_CUSTOMERS["answers"]) -> Recommendation:
    settings = plan.settings
    checking = _flags(settings, LoadOptions, DataOptions) | {"base": settings.base, "no_base": settings.no_base}
    checking |= {"student": settings.student, "keys": KEYS_FILE}
    commands = [
        *_marking(plan),
        command_line("customer", "add", customer),
        command_line("guard", OWN_SERVER, keys=KEYS_FILE, mark=_text_mark(plan)),
        _command("check", settings.model, checking, "--deployment", "api", "--url", _GUARD),
    ]
    reason = "They get no file to copy. The guard closes the server's shortcuts, and limits each key."
    if plan.can_mark_answers:
        reason += " It also marks each key's answers, so that a model trained on enough of them may name that key."
    return Recommendation(
        need="answers",
        ground="needs-no-weights",
        deployment="api",
        advice="For customers who need answers: keep the weights, and serve the model behind holdback's guard.",
        reason=reason,
        command=commands[0],
        then=tuple(commands[1:]),
        requires=("prompts", "server") if plan.can_mark_answers and not settings.data else ("server",),
        cost=_cost_of_answers(plan),
        traceable=plan.can_mark_answers,
        traced_by="text-mark" if plan.can_mark_answers else None,
    )


def _for_premises(plan: PlanResult, customer: str = EXAMPLE_CUSTOMERS["premises"]) -> Recommendation:
    settings = plan.settings
    out = _folder(settings, f"for-{customer}")
    flags = _flags(settings, LoadOptions, DataOptions) | {"base": settings.base[:1]}
    return Recommendation(
        need="premises",
        ground="needs-all-weights",
        deployment="whole",
        advice="For customers who run the model themselves: ship the weights, each copy with a hidden mark of its own.",
        reason="Nothing stops them from passing it on, but the mark tells you afterwards whose copy it was.",
        command=command_line("customer", "add", customer, quota=0),
        then=(_command("mark", settings.model, flags, "--customer", customer, "--out", out),),
        cost=CopyCost(source="weights", status="free", tokens=0, recovery=1.0),
        traceable=True,
        traced_by="weight-mark",
    )


def _for_tuning(plan: PlanResult) -> Recommendation:
    """A LoRA on the public base, which publishes nothing. A split only where the owner has hardened, or has no base."""
    if plan.base_status == "unknown":
        reason = "The advice depends on whether the model has a public base. Plan again with `--base` or `--no-base`."
        return _no_layers_yet(plan, "base-unknown", reason)
    if plan.base_status == "unasked":
        reason = "The hub could not be asked whether the model has a base. Plan again online, or with `--base`."
        return _no_layers_yet(plan, "base-unasked", reason)
    if plan.base_status == "none":
        return _without_base(plan)
    if not plan.bases:
        reason = "Its base was not used, so what its layers give away is not known. Plan again with `--base`."
        return _no_layers_yet(plan, "base-unused", reason)

    base = _base_to_tune(plan)
    if base is None:
        first = plan.bases[0]
        return replace(
            _for_premises(plan, _TUNER),
            need="tuning",
            ground="unlike-base",
            advice="For customers who tune it themselves: give each a whole copy with a hidden mark of their own.",
            reason=f"What they tune on {first.name} would not fit it: {first.obstacle}. "
            "Part of it could give most of it away, with no mark to name the customer.",
        )
    if not base.public:
        why = f": {base.ancestor.why}" if base.ancestor else ""
        reason = (
            f"Its base {base.name} is not known to be public{why}. If it is public, or another base is, plan again "
            "and name that model with `--base`. They can then tune that base."
        )
        return _no_layers_yet(plan, "base-unconfirmed", reason)
    if plan.hardened_layers:
        return _already_hardened(plan, base, plan.hardened_layers)
    if len(plan.bases) > 1 and base.name not in plan.settings.base:
        reason = "Its files name several bases, and they can tune only one. Plan again, naming that one with `--base`."
        return _no_layers_yet(plan, "several-bases", reason)
    return _at_home(plan, base)


def _base_to_tune(plan: PlanResult) -> PlanBase | None:
    """The base that a hardened model equals, or else the nearest whose LoRA would fit it, public if any is."""
    if plan.base_equality and plan.hardened_layers:
        return next(each for each in plan.bases if each.name == plan.base_equality.base)
    fitting = [each for each in plan.bases if each.obstacle is None]
    typed = [each for each in fitting if each.name in plan.settings.base]
    fitting = typed or [each for each in fitting if each.public] or fitting
    nearest = plan.base_curve[0].base if plan.base_curve else None
    return next((each for each in fitting if each.name == nearest), next(iter(fitting), None))


def _no_layers_yet(plan: PlanResult, ground: Ground, reason: str) -> Recommendation:
    advice = "For customers who want to tune it: hand over no layers yet. Serve answers, and tune it for them."
    return replace(_for_answers(plan, _TUNER), need="tuning", ground=ground, advice=advice, reason=reason)


def _without_base(plan: PlanResult) -> Recommendation:
    if plan.private_layers is None or plan.decision == "uninformative":
        reason = "The resilience score found no layers whose absence would stop a copy."
        return _no_layers_yet(plan, "no-layers-chosen", reason)
    if cheapest_leak(plan, "hosted"):
        reason = "The layers that they would get give most of the model away by themselves, with no mark to trace."
        return _no_layers_yet(plan, "layers-leak", reason)
    settings = plan.settings
    opening = _flags(settings, LoadOptions) | {"no_base": True}
    layers = ("--private", layer_ranges(plan.private_layers))
    # A plan cannot clear the published layers. `verify` can, and `split` writes nothing unless it has.
    verified = _folder(settings, "verified")
    hosted = ("--deployment", "hosted", "--stop-at-leak", "--out", verified)
    verify = _command("verify", settings.model, opening | _flags(settings, DataOptions), *layers, *hosted)
    return _marked_split(
        ground="no-base",
        advice=f"For customers who tune it themselves: split the model, and keep {name_layers(plan.private_layers)}.",
        reason="A model trained from scratch has no public base to hide behind, so every layer they get is your work.",
        commands=[verify, *_split_commands(settings, settings.model, opening, *layers, "--verified", verified)],
        cost=_cost_of_fit(plan),
    )


def _already_hardened(plan: PlanResult, base: PlanBase, layers: tuple[int, ...]) -> Recommendation:
    settings = plan.settings
    opening = _flags(settings, LoadOptions) | _typed_base(settings, base)
    return _marked_split(
        ground="hardened",
        advice=f"For customers who tune it themselves: split this hardened model, and keep {name_layers(layers)}.",
        reason=f"All else is the public base {base.name}, so the files that they get give nothing away.",
        commands=_split_commands(settings, settings.model, opening, "--private", layer_ranges(layers)),
        cost=_cost_of_fit(plan),
    )


def _at_home(plan: PlanResult, base: PlanBase) -> Recommendation:
    settings = plan.settings
    tuned = _folder(settings, f"tuned-by-{_TUNER}")
    opening = _flags(settings, LoadOptions) | _typed_base(settings, base)
    consents = {name: opening.get(name) for name in ("trust_remote_code", "allow_pickle")}
    admitting = {"model": settings.model, "adapter": f"{tuned}/adapter", **opening, **_prompts(settings)}
    instead = "A hardened split is then the way."
    if not base.can_harden:
        instead = "A hardened split would then be the way, but your model cannot be hardened."
    return Recommendation(
        need="tuning",
        ground="tune-at-home",
        deployment="api",
        advice=f"For customers who tune it themselves: have them train a LoRA on the public base {base.name}, and "
        "serve it on top of your model.",
        reason="A LoRA is a small add-on to a model's weights. They get none of yours and send no file of their data, "
        "though you see their prompts. Where their task needs what your fine-tune knows, it can keep little of what "
        f"tuning your model would gain them: under half on a heavy fine-tune, in a small test. {instead}",
        command=_command(
            "tune", base.name, {"lora": 16, "batch_tokens": 128, **consents, **_prompts(settings)}, "--out", tuned
        ),
        then=(
            *_marking(plan),
            command_line("customer", "add", _TUNER, **admitting, mark=_text_mark(plan)),
            command_line("serve", settings.model, **opening, keys=KEYS_FILE, mark=_text_mark(plan)),
        ),
        fallback=_towards_hardened_split(plan, base),
        requires=() if settings.data else ("prompts",),
        cost=_cost_of_answers(plan),
        traceable=plan.can_mark_answers,
        traced_by="text-mark" if plan.can_mark_answers else None,
    )


def _towards_hardened_split(plan: PlanResult, base: PlanBase) -> tuple[str, ...]:
    """`harden` chooses the private layers, so a plan of its result gives the commands that follow."""
    if not base.can_harden:
        return ()
    settings = plan.settings
    out = _folder(settings, "hardened")
    data = _flags(settings, DataOptions)
    enough_rows = sum(each.rows - each.skipped for each in plan.data) >= _ENOUGH_ROWS
    opening = _flags(settings, LoadOptions) | _typed_base(settings, base)
    # The hardened model's folder has the tokenizer.
    reopening = opening | data | {"tokenizer": None}
    return (
        _command("harden", settings.model, opening | data if enough_rows else opening, "--out", out),
        _command("plan", f"{out}/model", reopening, "--need", "tuning", "--out", _folder(settings, "hardened-plan")),
    )


def _marked_split(*, ground: Ground, advice: str, reason: str, commands: list[str], cost: CopyCost) -> Recommendation:
    return Recommendation(
        need="tuning",
        ground=ground,
        deployment="split",
        advice=advice,
        reason=reason,
        command=commands[0],
        then=tuple(commands[1:]),
        cost=cost,
        traceable=True,
        traced_by="boundary-mark",
    )


def _split_commands(settings: Settings, model: str, opening: dict[str, object], *layers: str) -> list[str]:
    halves = _folder(settings, "split")
    running = _flags(settings, LoadOptions) | {"tokenizer": None, "allow_pickle": False}
    return [
        _command("split", model, opening, *layers, "--out", halves),
        command_line("customer", "add", _TUNER),
        _command("serve", f"{halves}/private", running, "--keys", KEYS_FILE, "--mark", "--accept-leak"),
    ]


def _cost_of_answers(plan: PlanResult) -> CopyCost:
    point = best_student(plan)
    if point is None:
        return CopyCost(source="answers", status="not-measured")
    dollars = point.tokens * plan.settings.price / 1e6
    return CopyCost(source="answers", status="measured", tokens=point.tokens, recovery=point.recovery, dollars=dollars)


def _cost_of_fit(plan: PlanResult) -> CopyCost:
    fit = plan.boundary_fit
    if fit is None or fit.recovery is None:
        return CopyCost(source="hidden-states", status="not-measured")
    return CopyCost(source="hidden-states", status="measured", tokens=fit.query_tokens, recovery=fit.recovery)


def _marking(plan: PlanResult) -> list[str]:
    """The command that writes the text mark, if the model can carry one."""
    folder = _text_mark(plan)
    if folder is None:
        return []
    settings = plan.settings
    flags = _flags(settings, LoadOptions) | _prompts(settings) | {"base": settings.base[:1]}
    return [_command("mark", settings.model, {"text": True, **flags}, "--out", folder)]


def _text_mark(plan: PlanResult) -> str | None:
    return _folder(plan.settings, "text-mark") if plan.can_mark_answers else None


def _prompts(settings: Settings) -> dict[str, object]:
    """The plan's data, or else a file that the owner must supply."""
    return _flags(settings, DataOptions) | {"data": settings.data or PROMPTS_FILE}


def _typed_base(settings: Settings, base: PlanBase) -> dict[str, object]:
    """`--base` is the owner's word that a model is public, so it never holds one that holdback inferred."""
    return {"base": base.name} if base.name in settings.base else {}


def _folder(settings: Settings, purpose: str) -> str:
    name = re.sub(r"[^\w.-]+", "-", settings.model.rstrip("/").split("/")[-1]).strip(".-")
    return f"holdback-runs/{name or 'model'}-{purpose}"


def _flags(settings: Settings, *groups: type[Options]) -> dict[str, object]:
    """The plan's own values in these groups, without the defaults. The seed goes with the data, which it draws."""
    flags = {name: value for group in groups for name, value in group.without_defaults(vars(settings)).items()}
    if DataOptions in groups and settings.seed:
        flags["seed"] = settings.seed
    return flags


def _command(name: str, model: str, flags: dict[str, object], *words: str) -> str:
    return f"{command_line(name, model, **flags)} {shlex.join(words)}"
