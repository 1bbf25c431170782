"""One audit of a local model, from its options to its result and the file of the recovered layer."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from holdback.auditing.geometry.alignment import align_affine, align_orthogonal
from holdback.auditing.geometry.arrays import centred
from holdback.auditing.geometry.ellipsoid import Ellipsoid
from holdback.auditing.geometry.linear import Subspace
from holdback.auditing.geometry.records import regularity_of, span_of
from holdback.auditing.geometry.spectrum import intrinsic_dimension
from holdback.auditing.local import black_box
from holdback.auditing.local.black_box import BlackBox, ProbedOutputs, probe_rank
from holdback.auditing.local.output_defences import LayerAttacks, recommend, try_defences
from holdback.auditing.local.truth import confirm, describe_layer, same_layer, true_rows
from holdback.auditing.options import AuditOptions
from holdback.auditing.result import (
    LAYER_FILE,
    LEAK_ERROR,
    AuditResult,
    ChannelSummary,
    DefenceTrial,
    IntrinsicDimension,
    ModelFindings,
)
from holdback.auditing.true_layer import LastLayer, read_last_layer
from holdback.core.ancestry import unconfirmed
from holdback.core.errors import InputError
from holdback.core.progress import Progress
from holdback.core.results import Verdict, Versions
from holdback.core.run import Run
from holdback.core.stats import Floats
from holdback.core.tensor_files import write_tensors
from holdback.data import load_corpus
from holdback.model.bases import open_bases
from holdback.model.opening import Model, open_model


def check_replaceable(path: Path) -> None:
    """Only a layer that an earlier audit saved may be overwritten."""
    if not path.exists():
        return
    with suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:
        if "up_to" in (file.metadata() or {}):
            return
    raise InputError(f"{path} would be overwritten", "Choose another --out.")


def save_layer(path: Path, probe: ProbedOutputs, subspace: Subspace, axes: Floats | None, vocabulary: int) -> None:
    """`weight` is [tokens, rank], in the order of the token ids."""
    chunks = probe.layer(subspace, np.arange(vocabulary))
    weight = np.concatenate([(chunk if axes is None else chunk @ axes).astype(np.float32) for chunk in chunks])
    if not subspace.logits:
        weight -= weight.mean(0, dtype=np.float64)
    write_tensors(path, {"weight": weight}, up_to="linear map" if axes is None else "rotation")


_MOST_CHECKED_ENTRIES = 2**26
_DIMENSION_SAMPLES = 2048
_HONEST_ROWS, _HONEST_TOKENS = 16, 25


@dataclass(frozen=True)
class _Recovery:
    """What follows once the subspace is found. With no subspace, every field is unknown."""

    linear_error: float | None = None
    rotation_error: float | None = None
    checked_tokens: int = 0
    ellipsoid: Ellipsoid | None = None
    dimension: IntrinsicDimension | None = None
    defences: tuple[DefenceTrial, ...] = ()
    layer_file: str | None = None


def audit_model(options: AuditOptions, run: Run) -> AuditResult:
    progress = run.progress
    if options.save_layer:
        check_replaceable(run.folder("--save-layer") / LAYER_FILE)
        run.make_private()
    model = _open(options, progress)
    layer = read_last_layer(model)
    public, unsettled = _base_with_this_layer(model, layer, options, progress)
    true, box = describe_layer(model, layer), BlackBox(model, layer.head, seed=options.seed, logits=options.logits)
    probe = probe_rank(box, width=true.width, capped=true.soft_cap is not None, progress=progress)
    subspace, span = probe.linear.subspace, span_of(probe.linear)
    reading = confirm(probe.linear, true, true_rows(layer, probe.tokens, logits=options.logits))
    found = _Auditor(options, model, layer, box, probe, subspace, run).run() if subspace else _Recovery()
    verdict, doubts = _judge(found.linear_error, len(probe.table), options.adversary_budget)
    if public:
        verdict, doubts = "holds", ()
    fitted = found.ellipsoid.rotation if found.ellipsoid else None
    channel = ChannelSummary(name="whole vectors", route="local", open=True, requests=span.rows if subspace else None)
    if options.full:
        run.cache("rotation").drop()
    return AuditResult(
        command=options.command("audit"),
        versions=Versions.installed(),
        not_tried=(*_not_tried(options, found_subspace=subspace is not None), *unsettled),
        settings=options.settings(),
        model=model.summary,
        verdict=verdict,
        hidden_size=reading.hidden_size,
        norm=reading.norm,
        linear_error=found.linear_error,
        rotation_error=found.rotation_error,
        channels=(channel,),
        span=span,
        regularity=regularity_of(span, fitted, true_rank=true.rank),
        rotation=fitted,
        model_findings=ModelFindings(
            public_in=public,
            true_layer=true,
            queries=len(probe.table),
            checked_tokens=found.checked_tokens,
            reasons=(*reading.reasons, *doubts),
            soft_cap=subspace.cap if subspace else None,
            rotation_cost=black_box.rotation_cost(subspace.rank, model.summary) if subspace and true.norm else None,
            intrinsic_dimension=found.dimension,
            defences=found.defences,
            recommended=recommend(found.defences),
            layer_file=found.layer_file,
        ),
    )


@dataclass(frozen=True)
class _Auditor:
    options: AuditOptions
    model: Model
    layer: LastLayer
    box: BlackBox
    probe: ProbedOutputs
    subspace: Subspace
    job: Run

    def run(self) -> _Recovery:
        options, box, probe, subspace = self.options, self.box, self.probe, self.subspace
        ellipsoid = black_box.fit_rotation(box, probe, subspace, self.job) if options.full else None
        axes = ellipsoid.axes if ellipsoid else None
        self.job.progress.note("Checking the recovered layer against the weights")
        recovered, truth = self._beside_truth()
        if options.save_layer and self.job.out:
            save_layer(self.job.out / LAYER_FILE, probe, subspace, axes, len(box.tokens))
        states = subspace.coordinates(box.ask_up_to_offset("dimension", 0, _DIMENSION_SAMPLES).at(probe.tokens))
        return _Recovery(
            linear_error=align_affine(recovered, truth).relative,
            rotation_error=None if axes is None else align_orthogonal(recovered @ axes, truth).relative,
            checked_tokens=len(truth),
            ellipsoid=ellipsoid,
            dimension=intrinsic_dimension(states[np.isfinite(states).all(1)], options.seed),
            defences=self._try_defences() if options.defences else (),
            layer_file=LAYER_FILE if options.save_layer else None,
        )

    def _beside_truth(self) -> tuple[Floats, Floats]:
        subspace = self.subspace
        tokens = self.box.tokens[: max(_MOST_CHECKED_ENTRIES // subspace.rank, 4 * subspace.rank)]
        recovered = np.concatenate(list(self.probe.layer(subspace, tokens)))
        finite = np.isfinite(recovered).all(1)
        recovered = recovered[finite] if subspace.logits else centred(recovered[finite], 0)
        return recovered, true_rows(self.layer, tokens[finite], logits=subspace.logits)

    def _try_defences(self) -> tuple[DefenceTrial, ...]:
        model, seed, subspace = self.model, self.options.seed, self.subspace
        corpus = load_corpus(
            (), model.tokenizer, rows=_HONEST_ROWS, max_tokens=model.row_limit(_HONEST_TOKENS), seed=seed
        )
        prompts = [list(example.ids) for example in corpus.examples]
        model.check_rows(prompts)
        honest = self.box.continuing(prompts).at(np.sort(self.box.tokens)).astype(np.float64)
        truth = true_rows(self.layer, self.probe.tokens[subspace.columns], logits=subspace.logits)
        attacks = LayerAttacks(self.box, self.probe, subspace, truth, self.options.adversary_budget, seed)
        return try_defences(attacks, honest[~np.isnan(honest).any(1)], seed, self.job.progress)


def _open(options: AuditOptions, progress: Progress) -> Model:
    progress.note(f"Opening {options.target}")
    # The most exact outputs are the worst case for the owner.
    loading = replace(
        options.loading.with_base(options.base),
        dtype="float32" if options.loading.dtype == "auto" else options.loading.dtype,
    )
    return open_model(options.target, loading)


def _base_with_this_layer(
    model: Model, layer: LastLayer, options: AuditOptions, progress: Progress
) -> tuple[str | None, list[str]]:
    """The name of a public base whose head and final norm are the model's own, or else what could not be settled."""
    bases = open_bases(model, options.base.names, note=progress.note)
    unsettled = list(bases.gaps)
    for base in bases.opened:
        if not same_layer(layer, read_last_layer(base)):
            continue
        if base.is_public:
            return base.source.name, []
        unsettled.append(f"the last layer is its base's, but {unconfirmed(base.source.name, base.ancestor.ground)}")
    return None, [f"public head: {reason}" for reason in unsettled]


def _judge(error: float | None, requests: int, budget: int) -> tuple[Verdict, tuple[str, ...]]:
    """Not "holds": a model that gives whole vectors is not made safe by our failing to read them."""
    if error is None:
        return "inconclusive", ()
    if error > LEAK_ERROR:
        return "inconclusive", (f"The recovered layer is off by {error:.0%}. More queries may get the rest.",)
    if requests > budget:
        return "inconclusive", (f"{requests:,} vectors is over the budget, but one request may return many.",)
    return "leaks", ()


def _not_tried(options: AuditOptions, *, found_subspace: bool) -> Iterator[str]:
    for name, asked, flag in (("rotation", options.full, "--full"), ("defences", options.defences, "--defences")):
        if not found_subspace:
            yield f"{name}: the outputs' subspace was not found"
        elif not asked:
            yield f"{name}: {flag} was not given"
    if options.save_layer and not found_subspace:
        yield "saving the layer: none was recovered"
    if options.defences:
        yield "ranking: no attacker learns from which tokens come first, or from sampled text"
    yield "server: no deployment was probed"
