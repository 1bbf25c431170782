"""EX-Priv's experiments on real models, and the cost of copying, which the paper leaves out."""

from pathlib import Path

from holdback.model.opening import open_model
from holdback.model.options import LoadOptions
from holdback.papers.ex_priv_claims import claims_of
from holdback.papers.ex_priv_figures import figures_of, tables_of
from holdback.papers.ex_priv_pieces import VICTIMS, Piece, Victim, pieces_of
from holdback.papers.ex_priv_runs import ModelRuns
from holdback.papers.outcome import Outcome
from holdback.run.run import Run
from holdback.settings.reproduce import ReproductionSettings

_GPU_FLOPS = 400e12


def reproduce(settings: ReproductionSettings, run: Run) -> Outcome:
    folder, progress = run.folder("ex-priv, which is made of many long runs,"), run.progress
    shared = {name: getattr(settings, name) for name in ("data", "seed", "device", "budget", "benchmark_data")}
    pieces = {victim.name: list(pieces_of(victim, settings.scale, folder, **shared)) for victim in _victims(settings)}
    remaining = [piece for group in pieces.values() for piece in group if piece.finished() is None]
    # The paper's scale needs torchrun, so its commands are listed, and those that were run are read.
    if settings.scale == "small" and not settings.dry_run:
        while remaining:
            progress.note(f"{len(remaining)} to go. Running {remaining[0].command}")
            remaining.pop(0).run(progress=progress.shown)
    outcome = Outcome(not_tried=_to_do(remaining))
    for name, group in pieces.items():
        runs = ModelRuns.of(Path(name).name, [result for piece in group if (result := piece.finished())])
        outcome += Outcome(
            claims=tuple(claims_of(runs)),
            tables=tuple(tables_of(runs)),
            figures=tuple(figures_of(runs)),
            models=runs.models[:1],
        )
    return outcome


def _victims(settings: ReproductionSettings) -> list[Victim]:
    victims = VICTIMS[settings.scale]
    if chosen := [victim for victim in victims if settings.model in (None, victim.name)]:
        return chosen
    assert settings.model is not None
    architecture = open_model(settings.model, LoadOptions(device="cpu", stream=True)).architecture
    last = architecture.depth - 1
    sets = [*dict.fromkeys(str(round(last * quarter / 4)) for quarter in range(5)), *(["0-1"] if last else [])]
    return [Victim(settings.model, architecture.parameters, victims[-1].seeds, {"finetune": sets, "boundary": sets})]


def _to_do(pieces: list[Piece]) -> tuple[str, ...]:
    if not pieces:
        return ()
    flops = sum(piece.flops for piece in pieces)
    cost = f"up to {flops:.1e} FLOPs of training, or {flops / _GPU_FLOPS / 3600:.3g} hours of a GPU at 400 TFLOP/s"
    return (f"the runs below: {cost}", *(f"not run yet: {piece.command}" for piece in pieces))
