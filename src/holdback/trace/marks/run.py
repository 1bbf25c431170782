"""Writing one customer's marked copy of a model."""

import datetime
import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from holdback.core.cache import Cache
from holdback.core.disk import bytes_in, require_room
from holdback.core.errors import InputError
from holdback.core.files import cannot_write
from holdback.core.results import Versions, read_result
from holdback.core.run import Run
from holdback.data import check_sources
from holdback.guarding.keys_editing import record_copy
from holdback.model.batches import Row
from holdback.model.devices import dtype_name
from holdback.model.folders import refuse_to_overwrite, stream, write_model
from holdback.model.inputs import read_corpus
from holdback.model.opening import Model, open_model
from holdback.model.saved import SavedModel
from holdback.model.scoring import score_models
from holdback.model.stitching import StitchedModel
from holdback.model.tensors import TensorFiles, Tensors
from holdback.model.weights import Checkpoint
from holdback.trace.marks.evidence import SAMPLED_WEIGHTS, MarkTest, sampled_rows, weight_term, z_scores
from holdback.trace.marks.patterns import CALIBRATION_TOKENS, VERSION, Calibration, Pattern, Secret, calibrate
from holdback.trace.marks.result import MarkResult
from holdback.trace.marks.stamps import STAMP_SIZE, StampedTensors, has_stamp
from holdback.trace.marks.weights import MarkedTensors, layer_matrices
from holdback.trace.options import MarkOptions

_FOLDER = "model"
_REVISION = 2
_CARD = "A causal language model. Load it with `transformers.AutoModelForCausalLM`."
_UNNAMED_BASE = "(a local base model)"
"""No hub name has this form, so nobody can publish a model under it."""
_FIRST_STRENGTH = 0.005
_SPENT = 0.75
"""Of the budget, on the text at hand. The rest is left for other text."""
_LEAST_Z = 12
"""Twice what p < 1e-9 takes. A mark that starts weaker would not outlast any change."""
_LEAST_KEPT = 0.25
"""Of the z that the mark would have with no rounding."""


def mark_model(options: MarkOptions, run: Run) -> MarkResult:
    """The copy is made and tested in the run's private state, and becomes `model/` only once its result is written."""
    assert options.customer
    secret, target = Secret.from_environment(options.keys), run.folder("mark") / _FOLDER
    earlier = result_beside(target) if target.is_dir() else None
    if earlier is None or earlier.settings != options.settings():
        refuse_to_overwrite(target)
    check_sources(options.data.sources, options.data.reading)
    run.progress.note(f"Opening {options.model}")
    # Rounding in bfloat16 would cost about as much KL as the mark does.
    loading = replace(
        options.loading.with_base(options.base), stream=True, dtype=options.loading.dtype.replace("auto", "float32")
    )
    model = open_model(options.model, loading)
    _refuse_marked(model, secret)
    marker = _Marker(model, secret, options.customer)

    state = run.cache("mark")
    if earlier is None:
        result = _make_copy(options, marker, run, state)
        run.write_result(result)
        try:
            (state.path / _FOLDER).rename(target)
        except OSError as error:
            raise cannot_write(target, error) from error
    else:
        if not marker.has_made(target, earlier):
            refuse_to_overwrite(target)
        result = earlier
    record_copy(options.keys, options.customer, target, secret.value.decode())
    state.drop()
    return result


class _Marker:
    """One model and one customer's pattern."""

    def __init__(self, model: Model, secret: Secret, customer: str) -> None:
        self.model, self.customer = model, customer
        self._secret = secret
        self.pattern = Pattern(secret, customer)
        self.matrices = layer_matrices(model.weights)
        self.count = sum(math.prod(matrix.shape) for matrix in self.matrices)
        if not self.matrices:
            raise InputError(
                f"The layers of {model.source.name} have no matrix that can carry a mark", "Give another model."
            )

    def tensors(self, strength: float) -> Tensors:
        marked = MarkedTensors(self.model.weights, self.pattern, strength)
        if strength * math.sqrt(self.count) < STAMP_SIZE:
            # The stamp would spend more of so small a budget than the mark does.
            return marked
        return StampedTensors(marked, self.model.weights, self._secret)

    def divergence(self, strength: float, rows: Sequence[Row]) -> float:
        model = self.model
        clean = StitchedModel.whole(model.weights)
        layers = Checkpoint(model.architecture, self.tensors(strength))
        marked = clean.replacing(range(model.architecture.depth), layers)
        scores = score_models([marked], rows, model.parts, reference=clean)[marked]
        return max(float(scores.divergence.sum()), 0) / sum(len(row) - 1 for row in rows)

    def z(self, written: Tensors) -> float:
        original = self.model.weights.files
        terms = (
            weight_term(matrix, rows, original[matrix.on_disk], written[matrix.on_disk])
            for matrix, rows in sampled_rows(self._secret, self.matrices, SAMPLED_WEIGHTS).items()
        )
        return z_scores([MarkTest("weights", None, tuple(terms))], self.pattern)[0]

    def has_made(self, folder: Path, result: MarkResult) -> bool:
        """Whether the folder holds the copy that this result records, of these weights and under this secret."""
        written = _tensors_in(folder)
        if result.model.fingerprint != self.model.summary.fingerprint:
            return False
        if set(written.names) != set(self.model.weights.files.names):
            return False
        if any(written[matrix.on_disk].shape != matrix.shape for matrix in self.matrices):
            return False
        return math.isclose(self.z(written), result.z, rel_tol=1e-3)


def _make_copy(options: MarkOptions, marker: _Marker, run: Run, state: Cache) -> MarkResult:
    model, copy = marker.model, state.path / _FOLDER
    corpus = read_corpus(
        options.data, model, seed=options.seed, rows=CALIBRATION_TOKENS, token_limit=CALIBRATION_TOKENS
    )
    rows = [example.ids for example in corpus.examples]
    shutil.rmtree(copy, ignore_errors=True)
    precision = model.weights.files[marker.matrices[0].on_disk].dtype
    require_room(state.path, model.architecture.parameters * precision.itemsize - bytes_in(state.path))

    def find_strength() -> Calibration:
        run.progress.note(f"Finding the strength that a KL of {options.budget:g} allows")
        return calibrate(lambda each: marker.divergence(each, rows), _FIRST_STRENGTH, _SPENT * options.budget)

    cache = state.keyed(VERSION, _REVISION, model.summary, corpus.digest, options.budget, marker.pattern.identity)
    found = cache.once("strength", Calibration, find_strength)
    run.progress.note(f"Writing {run.folder('mark') / _FOLDER}")
    tensors = stream(marker.tensors(found.strength))
    write_model(model, copy, tensors, card=_CARD, bases=_bases_for_card(model), shard_bytes=options.shard_mib * 2**20)
    z = marker.z(_tensors_in(copy))
    if z < max(_LEAST_Z, _LEAST_KEPT * math.sqrt(min(marker.count, SAMPLED_WEIGHTS))):
        state.drop()
        raise InputError(
            f"A mark within a KL of {options.budget:g} does not survive saving in {dtype_name(precision)} "
            f"(z = {z:.1f})",
            "Raise --kl, or save the model in a finer precision first.",
        )
    return MarkResult(
        command=options.command("mark"),
        versions=Versions.installed(),
        not_tried=("other text: the KL was measured on the text listed here, which --data replaces",),
        date=datetime.date.today().isoformat(),
        settings=options.settings(),
        model=model.summary,
        customer=marker.customer,
        folder=_FOLDER,
        mark_version=VERSION,
        strength=found.strength,
        divergence=found.divergence,
        scored_tokens=sum(len(row) - 1 for row in rows),
        data=corpus.summaries,
        marked_parameters=marker.count,
        z=z,
    )


def _bases_for_card(model: Model) -> list[str]:
    """A base's path is not the customer's business. That there is a base must stay known, or `split` would miss it."""
    names = []
    for name in model.source.bases():
        is_path = os.path.exists(name) or name.count("/") > 1 or name.startswith((".", "~", "/"))  # noqa: PTH110
        names.append(_UNNAMED_BASE if is_path else name)
    return list(dict.fromkeys(names))


def _refuse_marked(model: Model, secret: Secret) -> None:
    """A copy with two marks would name the first customer too. So would an adapter that is merged into a copy."""
    source = model.weights_source
    if earlier := result_beside(source.folder.resolve()):
        raise InputError(
            f"{source.name} has the mark of {earlier.customer} already, who would be named for this copy too",
            f"Start from the unmarked model, {earlier.model.name}.",
        )
    if is_stamped(model, secret):
        raise InputError(
            f"{source.name} has a customer's mark already, and that customer would be named for this copy too",
            "Start from the unmarked model. `holdback match` tells whose copy this one is.",
        )


def is_stamped(model: Model, secret: Secret) -> bool:
    """Whether `mark` wrote these weights, or those beneath this adapter."""
    weights = model.weights
    if model.source.has_adapter:
        beneath = SavedModel(model.weights_source, model.options)
        weights = Checkpoint(beneath.architecture, beneath.tensors)
    return has_stamp(weights, secret)


def result_beside(copy: Path) -> MarkResult | None:
    try:
        result = read_result(copy.parent, MarkResult)
    except InputError:
        return None
    return result if isinstance(result, MarkResult) and result.folder == copy.name else None


def _tensors_in(folder: Path) -> Tensors:
    return TensorFiles(sorted(folder.glob("*.safetensors")))
