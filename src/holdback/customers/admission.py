"""Admitting a customer's adapter: reading it as a stranger's, and testing what would be served for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from holdback.core.errors import InputError, LeakError
from holdback.core.run import Run
from holdback.customers.options import AdapterOptions
from holdback.customers.report import HARMS, effects_text
from holdback.customers.result import Effects, harms
from holdback.customers.retraining import retrain
from holdback.customers.theft import Thief, counts_under
from holdback.customers.workshop import Workshop
from holdback.data import Example, check_sources
from holdback.decide.distillation.answers import Ids, within_quota
from holdback.guarding.text_mark import TextMark, read_text_mark
from holdback.model.adapters import linear_modules
from holdback.model.added_lora import AddedLora, read_added_lora
from holdback.model.architecture import Architecture
from holdback.model.base_models import BaseModel, find_bases
from holdback.model.inputs import open_victim, read_corpus
from holdback.model.opening import Model
from holdback.model.source import ADAPTER_CONFIG
from holdback.ship.tune.scale import answer_loss, choose_scale
from holdback.trace.marks.text_run import FEWEST_TOKENS, mark_text
from holdback.trace.marks.text_tokens import markable_tokens
from holdback.trace.options import MarkOptions

LARGEST_RANK = 128
_LARGEST_CONFIG_BYTES = 2**20
_SPARE_BYTES = 2**22
"""For the names of the tensors."""
_LARGEST_CHANGE = 1000
"""A bound on what is added to any one weight. Trained weights are seldom above 10."""
_MOST_TEST_TOKENS = 8000
_FEWEST_PROMPTS = 8
_SCORING_PROMPTS = 24
_SHARED_ROWS = 256
_LARGEST_LOSS = 50.0
"""In nats a token. Guessing among a million tokens costs 14."""


class NotAdmittedError(LeakError):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"Not admitted. {cause}", fix)


@dataclass(frozen=True)
class AdmittedAdapter:
    lora: AddedLora
    """What is to be served."""
    owner: Model
    scale: float
    effects: Effects


def admit(options: AdapterOptions, run: Run) -> AdmittedAdapter:
    """`run` has no folder, and is claimed. Raises `NotAdmittedError`."""
    assert options.model is not None
    assert options.adapter is not None
    folder = Path(options.adapter).expanduser()
    if not (folder / ADAPTER_CONFIG).is_file():
        inner = folder / "adapter"
        fix = f"Give {inner}." if (inner / ADAPTER_CONFIG).is_file() else "Give the folder of a PEFT adapter."
        raise InputError(f"There is no {ADAPTER_CONFIG} in {folder}", fix)
    check_sources(options.shared, options.data.reading)
    mark = read_text_mark(Path(options.mark).expanduser()) if options.mark else None
    owner = open_victim(options.model, options.loading.with_base(options.base), options.data, run.progress)
    theirs = read_untrusted(folder, owner.architecture)
    examples = read_corpus(options.data, owner, seed=options.seed, rows=options.tokens // 8).examples
    shop = Workshop(owner, _base_of(owner, examples, options, run), run.cache("admission"), run.progress, options.seed)
    prompts = shop.prompts_of(examples)
    if len(prompts) < _FEWEST_PROMPTS:
        fix = f"Give --data at least {_FEWEST_PROMPTS}, and better some hundreds."
        raise InputError(f"The data has only {len(prompts)} different prompts", fix)
    shared: Sequence[Example] = ()
    if options.shared:
        rows = replace(options.data, sources=options.shared)
        shared = read_corpus(rows, owner, seed=options.seed, rows=_SHARED_ROWS).examples
    if mark and mark.vocabulary_size != owner.architecture.vocabulary_size:
        raise InputError(f"The mark in {options.mark} is for another model, {mark.model}", "Check --mark.")
    mark = mark or _new_mark(owner, options, run)

    _require_finite(shop.base_with(theirs), prompts)
    if options.as_is:
        _require_finite(theirs.on(owner), prompts)
        shared = shared or shop.text_of(shop.base_with(theirs), prompts, options.tokens // 4)
        scale = choose_scale(owner, theirs, shared).value
        lora = theirs.scaled(scale)
    else:
        lora, scale = retrain(shop, theirs, prompts, options.tokens, shared)

    trial = AdapterTrial(shop, prompts, mark, min(options.tokens, _MOST_TEST_TOKENS))
    effects = trial.effects(lora.on(owner), shop.base_with(theirs.scaled(scale)))
    for line in effects_text(effects):
        run.progress.note(line)
    if found := harms(effects):
        cause = " ".join(HARMS[code] for code in found)
        raise NotAdmittedError(cause, "Ask for one that is tuned on their task alone.")
    if options.as_is and not effects.is_measured:
        cause = "No copy learnt from so few tokens, so the customer's own weights are untested"
        raise NotAdmittedError(cause, "Raise --tokens, or leave out --as-is.")
    return AdmittedAdapter(lora, owner, scale, effects)


def read_untrusted(folder: Path, architecture: Architecture) -> AddedLora:
    """The size is checked before any file is opened."""
    sides = (
        sum(module.get_parameter("weight").shape)
        for layer in architecture.layers(architecture.outline)
        for module in linear_modules(layer).values()
    )
    largest = 4 * LARGEST_RANK * sum(sides) + _SPARE_BYTES
    fix = f"Ask for a plain LoRA with a rank of at most {LARGEST_RANK}."
    for path in folder.glob("adapter*"):
        limit = _LARGEST_CONFIG_BYTES if path.name == ADAPTER_CONFIG else largest
        if path.is_file() and path.stat().st_size > limit:
            raise NotAdmittedError(f"{path} is over {limit:,} bytes", fix)
    try:
        lora = read_added_lora(folder, architecture)
    except InputError as error:
        raise NotAdmittedError(error.cause, error.fix) from error
    if lora.rank > LARGEST_RANK:
        raise NotAdmittedError(f"The adapter {folder} has a rank of {lora.rank}", fix)
    for module, (down, up) in lora.matrices.items():
        if not up.norm(dim=1).max() * down.norm(dim=0).max() <= _LARGEST_CHANGE:
            cause = f"The adapter {folder} has values so large that the model could overflow, in {module}"
            raise NotAdmittedError(cause, "Ask for one that is trained anew, at a lower learning rate.")
    return lora


class AdapterTrial:
    """Plain distillation at `tokens`, to set beside what half as many give with an adapter in place."""

    def __init__(self, shop: Workshop, prompts: Sequence[Ids], mark: TextMark | None, tokens: int) -> None:
        held_out = min(_SCORING_PROMPTS, len(prompts) // 4)
        self._shop = shop
        self._prompts = prompts[held_out:]
        self._tokens = tokens
        self._thief = Thief(shop, prompts[:held_out], mark)
        self._plain = self._thief.ask(shop.owner, self._prompts, tokens)
        if not within_quota(self._plain, tokens // 2):
            raise InputError("--tokens does not pay for one answer", "Raise it, or give shorter prompts.")
        self._plain_copy = self._thief.copy(self._plain, shop.base)

    def effects(self, served: Model, known: Model) -> Effects:
        """`known` is the base with the customer's adapter, which they have."""
        shop, thief = self._shop, self._thief
        answers = thief.ask(served, self._prompts, self._tokens // 2)
        leaked = thief.copy(answers, known)
        effects = Effects(
            tokens=self._tokens,
            plain_recovery=self._plain_copy.recovery,
            recovery=max(leaked.recovery, thief.copy(answers, shop.base).recovery),
            leaked_low=leaked.low,
        )
        if not thief.bias:
            return effects
        plain = within_quota(self._plain, self._tokens // 2)
        usual = counts_under(shop.owner, self._plain)
        return replace(
            effects,
            mark_strength=thief.mark_strength(answers, served) / thief.mark_strength(plain, shop.owner),
            revealed=thief.pattern_revealed(answers, served, known, usual),
            plain_revealed=thief.pattern_revealed(plain, shop.owner, shop.base, usual),
        )


def _base_of(owner: Model, examples: Sequence[Example], options: AdapterOptions, run: Run) -> BaseModel:
    """Never the one that the adapter names: a stranger's file must not choose what is downloaded."""
    bases = find_bases(owner, options.base, [example.ids for example in examples], run.progress)
    if not bases.usable:
        raise InputError(
            f"No base of {owner.source.name} is known, or none can be opened",
            "Name the public model that the customer tuned with --base.",
        )
    named = [base for base in bases.usable if base.model.ancestor.named_by == "owner"]
    base = (named or bases.usable)[0]
    run.progress.note(f"Taking {base.name} as the base that the customer tuned")
    return base


def _new_mark(owner: Model, options: AdapterOptions, run: Run) -> TextMark | None:
    """None for a model that cannot carry one."""
    if len(markable_tokens(owner.tokenizer)) < FEWEST_TOKENS:
        return None
    folder = run.cache("mark").path
    mark_text(MarkOptions.of({**options.flags(), "text": True}), Run(folder, run.progress))
    return read_text_mark(folder)


def _require_finite(model: Model, prompts: Sequence[Ids]) -> None:
    """Finite weights can still overflow."""
    examples = [Example((*prompt, prompt[-1]), 1) for prompt in prompts[:_FEWEST_PROMPTS]]
    if not answer_loss(model, examples) < _LARGEST_LOSS:
        cause = "With the adapter, the model's outputs overflow"
        raise NotAdmittedError(cause, "Ask for one that is trained anew, at a lower learning rate.")
