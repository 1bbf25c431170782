"""One run of `plan`, from settings to result."""

from holdback.attacks.relatives import Relative, find_relative
from holdback.evaluation.planning.free_copiers import try_free_copiers
from holdback.evaluation.planning.resilience import FULL, VICTIM, Resilience, Variant
from holdback.evaluation.planning.selection import MOST_ROWS, Selector, doubling_looks, prefix
from holdback.inputs import open_victim, read_corpus
from holdback.results.common import Versions
from holdback.results.plan import Decision, PlanResult, Score
from holdback.run.run import Run
from holdback.settings.plan import PlanSettings
from holdback.stats import ratio_over_seeds

_EPSILONS = [step / 10 for step in range(1, 11)]
_ALWAYS_NOT_TRIED = (
    "training: no copier was trained on the model's answers",
    "boundary: no copier was shown the hidden states that the private layers hand to the public ones",
)


def make_plan(settings: PlanSettings, run: Run) -> PlanResult:
    progress, cache = run.progress, run.cache("plan")
    victim = open_victim(settings, progress, stream=settings.stream)
    corpus = read_corpus(settings, victim, rows=settings.samples or MOST_ROWS)
    rows = [example.ids for example in corpus.examples]
    relative = find_relative(victim, settings, rows, progress)
    seeds = range(settings.seed, settings.seed + settings.seeds)
    resilience = Resilience(victim, rows, seeds, cache, progress)
    depth, epsilon = victim.architecture.depth, settings.epsilon
    selector = Selector(resilience, depth, [len(rows)] if settings.samples else doubling_looks(len(rows)))

    if settings.curve:
        prefixes = [prefix(length) for length in range(1, depth + 1)]
        resilience.measure([VICTIM, FULL, *prefixes, *((index,) for index in range(1, depth))], selector.looks[0])
    selector.settle(epsilon)
    choices = tuple(selector.choose(each) for each in sorted({*_EPSILONS, epsilon}))
    choice = next(each for each in choices if each.epsilon == epsilon)
    private, clear_layers = choice.private_layers, selector.first_clear_pass(epsilon)
    decision: Decision = "clear" if choice.clear else "too close"
    if selector.passes(VICTIM, epsilon):
        decision = "uninformative"

    read = resilience.losses(FULL).shape[1]
    if private:
        copiers, not_tried = try_free_copiers(victim, relative, private, rows, selector.looks, settings.seed, progress)
    else:
        copiers, not_tried = [], [f"{name}: no private layers were chosen" for name in ("skip", "relative")]
    full = _score(resilience, FULL)
    cache.drop()
    return PlanResult(
        command=settings.command("plan"),
        model=victim.summary,
        versions=Versions.installed(),
        not_tried=(*not_tried, *_ALWAYS_NOT_TRIED),
        settings=settings,
        private_layers=private,
        private_share=victim.summary.share_of(private) if private else None,
        decision=decision,
        clear_layers=clear_layers,
        victim_loss=_score(resilience, VICTIM).mean,
        full_score=full.mean,
        full_stderr=full.stderr,
        threshold=(1 - epsilon) * full.mean,
        scores=tuple(_score(resilience, layers) for layers in resilience.measured),
        choices=choices,
        relative=relative.name if isinstance(relative, Relative) else None,
        copiers=tuple(copiers),
        rows_read=read,
        tokens_read=int(resilience.tokens[:read].sum()),
        data=corpus.summaries,
        streamed=victim.parts.streams,
    )


def _score(resilience: Resilience, variant: Variant) -> Score:
    losses = resilience.losses(variant)
    tokens = resilience.tokens[: losses.shape[1]]
    estimate = ratio_over_seeds(losses, tokens)
    return Score(
        layers=variant if isinstance(variant, tuple) else (),
        mean=estimate.mean,
        stderr=estimate.stderr,
        by_seed=tuple((losses.sum(1) / tokens.sum()).tolist()),
        rows=estimate.rows,
    )
