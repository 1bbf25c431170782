"""Which copiers a run has, and why it lacks the others."""

from dataclasses import dataclass

from holdback.attacks.boundary import BOUNDARY, BOUNDARY_RELATIVE
from holdback.attacks.from_answers import FINETUNE, FROZEN, RELATIVE, SKIP
from holdback.attacks.interface import Copier
from holdback.attacks.relatives import NoRelative, Relative
from holdback.errors import InputError
from holdback.settings.verify import COPIERS, AttackSettings

_BY_NAME = {copier.name: copier for copier in (BOUNDARY, BOUNDARY_RELATIVE, RELATIVE, FROZEN, FINETUNE, SKIP)}


@dataclass(frozen=True)
class Lineup:
    copiers: list[Copier]
    not_tried: list[str]


def line_up(settings: AttackSettings, wanted: tuple[str, ...], relative: Relative | NoRelative) -> Lineup:
    """A copier whose relative exists but cannot be opened stays in, so that the verdict is not "holds"."""
    lineup = Lineup([], [])
    for copier in map(_BY_NAME.__getitem__, COPIERS):
        if copier.sees_boundary and settings.deployment == "hosted":
            lineup.not_tried.append(f"{copier.name}: a hosted deployment gives out no hidden states")
        elif copier.from_relative and isinstance(relative, NoRelative) and not relative.named:
            if copier.name in settings.copiers:
                raise InputError(f"The copier {copier.name} has no start: {relative.reason}", "Name one with --base.")
            lineup.not_tried.append(f"{copier.name}: {relative.reason}")
        elif copier.name not in wanted:
            lineup.not_tried.append(f"{copier.name}: not among the chosen copiers")
        else:
            lineup.copiers.append(copier)
    return lineup
