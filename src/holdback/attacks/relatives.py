"""Finding the public model that a copier would start from."""

from collections.abc import Sequence
from dataclasses import dataclass

from holdback.errors import HoldbackError
from holdback.model.batches import Row
from holdback.model.opening import Model, check_can_lend, open_relative, share_vocabulary
from holdback.model.stitching import StitchedModel
from holdback.run.progress import Progress
from holdback.settings.common import VictimSettings


@dataclass(frozen=True)
class Relative:
    model: Model
    start: StitchedModel
    """What the copier has with no layer published."""
    start_name: str

    @property
    def name(self) -> str:
        return self.model.source.name


@dataclass(frozen=True)
class NoRelative:
    reason: str
    named: bool = False
    """Whether a relative is known to exist, though it could not be used."""


def find_relative(
    victim: Model, settings: VictimSettings, rows: Sequence[Row], progress: Progress
) -> Relative | NoRelative:
    """`--base`, else the card's `base_model`. Only a relative that the user named is worth an error."""
    if settings.no_relative:
        return NoRelative("turned off with --no-relative")
    name = settings.base or victim.source.card_base()
    if name is None:
        return NoRelative("no public relative was named, by --base or by the model card")
    progress.note(f"Opening the public relative {name}")
    try:
        model = open_relative(victim, name, named_by_user=bool(settings.base))
        if share_vocabulary(victim, model, rows):
            return Relative(model, StitchedModel.whole(model.weights), name)
        # Distributions over different tokens cannot be compared, so the start borrows the public shell.
        every_layer = range(victim.architecture.depth)
        check_can_lend(model, victim, every_layer)
    except HoldbackError as error:
        if settings.base:
            raise
        return NoRelative(f"the model card names {name}, which could not be used: {error.cause}", named=True)
    start = StitchedModel.whole(victim.weights).replacing(every_layer, model.weights)
    return Relative(model, start, f"the layers of {name} with this model's embedding and head")
