"""Writing one customer's marked copy of a model."""

import math
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from holdback.data import check_sources
from holdback.defences.mark_evidence import SAMPLED_WEIGHTS, MarkTest, sampled_rows, weight_term, z_scores
from holdback.defences.marks import CALIBRATION_TOKENS, VERSION, Calibration, Pattern, Secret, calibrate
from holdback.defences.weight_marks import MarkedTensors, Matrix, layer_matrices
from holdback.errors import InputError
from holdback.inputs import read_corpus, read_options
from holdback.model.batches import Row
from holdback.model.folders import refuse_to_overwrite, stream, write_model
from holdback.model.opening import Model, open_model
from holdback.model.options import LoadOptions, dtype_name
from holdback.model.scoring import score_models
from holdback.model.stitching import StitchedModel
from holdback.model.tensors import TensorFiles, Tensors
from holdback.model.weights import Checkpoint
from holdback.results.common import Versions
from holdback.results.mark import MarkResult
from holdback.results.storage import read_result
from holdback.run.run import Run
from holdback.settings.trace import MarkSettings

_FOLDER = "model"
_CARD = "A causal language model. Load it with `transformers.AutoModelForCausalLM`."
_FIRST_STRENGTH = 0.005
_SPENT = 0.75
"""Of the budget, on the text at hand. The rest is left for other text."""
_LEAST_Z = 12
"""Twice what p < 1e-9 takes. A mark that starts weaker would not outlast any change."""
_LEAST_KEPT = 0.25
"""Of the z that the mark would have with no rounding."""


def mark_model(settings: MarkSettings, run: Run) -> MarkResult:
    assert settings.customer
    secret, target = Secret.from_environment(), run.folder("mark") / _FOLDER
    refuse_to_overwrite(target)
    check_sources(settings.data, read_options(settings))
    run.progress.note(f"Opening {settings.model}")
    # Rounding in bfloat16 would cost about as much KL as the mark does.
    options = replace(LoadOptions.of(settings, stream=True), dtype=settings.dtype.replace("auto", "float32"))
    model, pattern = open_model(settings.model, options), Pattern(secret, settings.customer)
    _refuse_marked(model)
    if not (matrices := layer_matrices(model.weights)):
        raise InputError(f"The layers of {settings.model} have no matrix that can carry a mark", "Give another model.")
    corpus = read_corpus(settings, model, rows=CALIBRATION_TOKENS, token_limit=CALIBRATION_TOKENS)
    rows = [example.ids for example in corpus.examples]

    def find_strength() -> Calibration:
        run.progress.note(f"Finding the strength that a KL of {settings.kl:g} allows")
        return calibrate(lambda each: _divergence(model, pattern, each, rows), _FIRST_STRENGTH, _SPENT * settings.kl)

    cache = run.cache("mark").keyed(VERSION, model.summary, corpus.digest, settings.kl, pattern.identity)
    found = cache.once("strength", Calibration, find_strength)
    run.progress.note(f"Writing {target}")
    # A base's path on the owner's machine is not the customer's business.
    bases = [name for name in model.source.bases() if not os.path.exists(name) and name.count("/") < 2]  # noqa: PTH110
    marked = MarkedTensors(model.weights, pattern, found.strength)
    write_model(model, target, stream(marked), card=_CARD, bases=bases, shard_bytes=settings.shard_mib * 2**20)
    z = _z(model.weights.files, TensorFiles(sorted(target.glob("*.safetensors"))), matrices, secret, pattern)
    cache.drop()
    count = sum(math.prod(matrix.shape) for matrix in matrices)
    if z < max(_LEAST_Z, _LEAST_KEPT * math.sqrt(min(count, SAMPLED_WEIGHTS))):
        shutil.rmtree(target)
        precision = dtype_name(marked[matrices[0].on_disk].dtype)
        raise InputError(
            f"A mark within a KL of {settings.kl:g} does not survive saving in {precision} (z = {z:.1f})",
            "Raise --kl, or save the model in a finer precision first.",
        )
    return MarkResult(
        command=settings.command("mark"),
        versions=Versions.installed(),
        not_tried=("other text: the KL was measured on the text listed here, which --data replaces",),
        settings=settings,
        model=model.summary,
        customer=settings.customer,
        folder=_FOLDER,
        mark_version=VERSION,
        strength=found.strength,
        divergence=found.divergence,
        scored_tokens=sum(len(row) - 1 for row in rows),
        data=corpus.summaries,
        marked_parameters=count,
        z=z,
    )


def _refuse_marked(model: Model) -> None:
    """A copy with two marks would name the first customer too. Only the result beside it tells, and not the copy."""
    folder, earlier = model.weights_source.folder.resolve(), None
    with suppress(InputError):
        earlier = read_result(folder.parent)
    if isinstance(earlier, MarkResult) and earlier.folder == folder.name:
        raise InputError(
            f"{model.source.name} has the mark of {earlier.customer} already, who would be named for this copy too",
            f"Mark the unmarked model, {earlier.model.name}.",
        )


def _divergence(model: Model, pattern: Pattern, strength: float, rows: Sequence[Row]) -> float:
    clean = StitchedModel.whole(model.weights)
    layers = Checkpoint(model.architecture, MarkedTensors(model.weights, pattern, strength))
    marked = clean.replacing(range(model.architecture.depth), layers)
    scores = score_models([marked], rows, model.parts, reference=clean)[marked]
    return max(float(scores.divergence.sum()), 0) / sum(len(row) - 1 for row in rows)


def _z(original: Tensors, written: Tensors, matrices: Sequence[Matrix], secret: Secret, pattern: Pattern) -> float:
    terms = (
        weight_term(matrix, rows, original[matrix.on_disk], written[matrix.on_disk])
        for matrix, rows in sampled_rows(secret, matrices, SAMPLED_WEIGHTS).items()
    )
    return z_scores([MarkTest("weights", None, tuple(terms))], pattern)[0]
