"""`holdback.plan`."""

from collections.abc import Sequence
from functools import partial

from holdback.api.runs import PathLike, execute
from holdback.results.plan import PlanResult
from holdback.settings.plan import PlanSettings


def plan(
    model: PathLike,
    *,
    need: str = "answers",
    data: PathLike | Sequence[PathLike] = (),
    base: PathLike | Sequence[PathLike] | None = None,
    no_base: bool = False,
    no_relative: bool = False,
    epsilon: float = 0.2,
    samples: int | None = None,
    max_samples: int | None = None,
    curve: bool = False,
    fit_tokens: int | None = None,
    seeds: int = 3,
    seed: int = 0,
    max_tokens: int = 512,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    tokenizer: PathLike | None = None,
    device: str = "auto",
    dtype: str = "auto",
    stream: bool = False,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    out: PathLike | None = None,
    progress: bool = False,
) -> PlanResult:
    """Advise how to ship `model`, a hub name or a folder, for each thing that a customer may need.

    Each argument is the flag of the same name in `holdback plan --help`. Nothing is written without `out`.
    Raises `InputError` for what cannot be used and `RunError` for a run that fails.
    """
    settings = PlanSettings.of(locals())
    from holdback.evaluation.planning.planner import make_plan

    return execute(partial(make_plan, show_advice=True), settings, out, progress)
