"""One match of the owner's model against a suspect, from settings to result."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from holdback.attacks.base_models import BaseModel, find_bases
from holdback.data import check_sources
from holdback.defences.mark_evidence import (
    SAMPLED_WEIGHTS,
    BehaviourTests,
    MarkTest,
    Runner,
    SampledText,
    find_mark,
    sampled_rows,
    weight_term,
)
from holdback.defences.marks import Secret, first_tokens
from holdback.defences.weight_marks import layer_matrices
from holdback.errors import InputError
from holdback.inputs import read_corpus, read_options
from holdback.model.batches import Row
from holdback.model.gguf_file import is_gguf
from holdback.model.opening import Model, open_model
from holdback.model.options import LoadOptions, free_bytes
from holdback.model.served import open_beside_server, open_served
from holdback.model.stitching import StitchedModel
from holdback.model.weights import Weights
from holdback.provenance.lineage import FAR_FROM_BASE, Descent, cosine, relatedness
from holdback.provenance.relation import compare_with_server, relate
from holdback.provenance.suspect import Suspect
from holdback.provenance.texts import BASE, YOURS, Rates, TextProbe
from holdback.results.common import ModelSummary, Versions
from holdback.results.endpoint import Traffic
from holdback.results.match import Comparison, Lineage, MarkFinding, MatchResult, Origin, TextTest
from holdback.run.progress import Progress
from holdback.servers.address import Address
from holdback.servers.dialects.base import HARMLESS_CAP
from holdback.servers.failures import Stopped
from holdback.servers.generation import Generator, open_generator
from holdback.servers.session import Server, connect
from holdback.servers.vocabulary import Vocabulary
from holdback.settings.common import VictimSettings
from holdback.settings.trace import MatchSettings
from holdback.web.keys import Keys

_PROMPT_TOKENS = 16_384
_NAME_THE_BASE = "Name your model's public base with --base, or state with --no-base that it has none."


@dataclass
class _Findings:
    """What is known so far. A server may stop answering at any point, and the rest still holds."""

    origin: Origin | None = None
    because: str = ""
    marks: list[MarkFinding] = field(default_factory=list)
    mark_tokens: int = 0
    lineage: Lineage | None = None
    text_tests: list[TextTest] = field(default_factory=list)
    comparison: Comparison | None = None
    reasons: list[str] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list)
    bases: tuple[str, ...] = ()
    served_model: str | None = None
    traffic: Traffic = field(default_factory=lambda: Traffic(requests=0, resumed=0, tokens=0))


def match_suspect(settings: MatchSettings, address: Address | None, progress: Progress) -> MatchResult:
    customers = _customers(settings)
    secret = Secret.from_environment() if customers else None
    check_sources(settings.data, read_options(settings))
    found = _Findings(marks=[MarkFinding(customer=name) for name in customers])
    owner = _open_owner(settings, progress)
    case = _Case(owner, settings, secret, found, progress) if owner else None
    if address:
        _match_server(case, address, settings, found, progress)
    elif case:
        case.match_weights(settings.url)
    return _result(settings, owner.summary if owner else None, found)


def _customers(settings: MatchSettings) -> list[str]:
    listed = [] if settings.keys is None else Keys(Path(settings.keys).expanduser()).customers
    return list(dict.fromkeys([*settings.customer, *(customer.name for customer in listed)]))


def _open_owner(settings: MatchSettings, progress: Progress) -> Model | None:
    """None for a GGUF file, of which only the last layer is used."""
    if is_gguf(settings.model):
        if settings.is_server and not (settings.tests_marks or settings.base or settings.no_relative):
            return None
        raise InputError(
            f"Your model, {settings.model}, is a GGUF file, which can only be matched with a server's last layer",
            "Give the Hugging Face folder that it was converted from.",
        )
    if settings.is_server:
        return open_beside_server(settings.model, settings, progress)
    progress.note(f"Opening {settings.model}")
    options = LoadOptions.of(settings, stream=True)
    # Rounding in bfloat16 is as large as a mark.
    return open_model(settings.model, replace(options, dtype=settings.dtype.replace("auto", "float32")))


def _result(settings: MatchSettings, model: ModelSummary | None, found: _Findings) -> MatchResult:
    relation, margin = (relate(found.comparison) if found.comparison else None) or (None, None)
    if found.comparison and not relation:
        found.reasons.append("The server's values are too coarse or too noisy to tell this model from a near relative.")
    if found.comparison and found.comparison.on_ellipsoid is None:
        found.not_tried.append("ellipsoid: the model has no final norm, or its layer lacks full rank")
    if relation and not found.text_tests:
        found.not_tried.append("other layers: a model that was tuned with its last layer frozen matches as the same")
    if not found.marks:
        found.not_tried.append("marks: no customer was named, by --customer or --keys")
    if any(mark.found for mark in found.marks):
        found.origin, found.because = "yours", "It carries a mark that was drawn from your secret."
    return MatchResult(
        command=settings.command("match"),
        versions=Versions.installed(),
        not_tried=tuple(found.not_tried),
        settings=settings,
        model=model,
        served_model=found.served_model,
        relation=relation,
        margin=margin,
        comparison=found.comparison,
        reasons=tuple(dict.fromkeys(found.reasons)),
        traffic=found.traffic,
        origin=found.origin,
        origin_reason=found.because,
        marks=tuple(found.marks),
        mark_tokens=found.mark_tokens,
        bases=found.bases,
        lineage=found.lineage,
        text_tests=tuple(found.text_tests),
    )


def _match_server(
    case: "_Case | None", address: Address, settings: MatchSettings, found: _Findings, progress: Progress
) -> None:
    layer, tokens = open_served(case.owner if case else settings.model, settings, progress)
    assert layer
    with connect(address, settings) as client:
        server, generator = Server(client, Vocabulary(tokens), settings.seed), None
        found.because = "A GGUF file shows only the last layer here. Give your model's folder to test its origin."
        try:
            generator = case.match_text(server) if case else None
        except Stopped as stop:
            found.because = found.because if found.origin else str(stop)
        dialect = server.metadata.dialect
        if found.origin and generator and generator.top_k < HARMLESS_CAP and dialect and dialect.name == "guard":
            found.not_tried.append("last layer: the server is behind a guard, which gives no whole output vectors")
        else:
            try:
                found.comparison = compare_with_server(layer, server, settings, progress)
            except Stopped as stop:
                found.reasons.append(str(stop))
    if server.vocabulary.misfits:
        found.reasons.append("The server's tokens are not those of the model's tokenizer.")
    found.served_model, found.traffic = server.metadata.model, server.traffic


class _Case:
    """The owner's side of a match: the model, its bases, the text to try, and the customers' marks."""

    def __init__(
        self, owner: Model, settings: MatchSettings, secret: Secret | None, found: _Findings, progress: Progress
    ) -> None:
        self.owner, self._settings, self._secret, self._found, self._progress = owner, settings, secret, found, progress
        self._matrices = layer_matrices(owner.weights)
        self._layers = range(max(1, owner.architecture.depth - 1))
        most = max(settings.tokens, _PROMPT_TOKENS)
        self._rows: list[Row] = [
            each.ids for each in read_corpus(settings, owner, rows=most, token_limit=most).examples
        ]
        # A base that the files name counts in spite of --no-base: leaving it out would accuse its every user.
        named = VictimSettings(model=settings.model, base=settings.base, other_bases=settings.other_bases)
        known = find_bases(owner, named, self._rows, progress)
        self._bases: Sequence[BaseModel] = known.usable
        found.bases = tuple(base.name for base in known.usable)
        self._unknown_base = ""
        """Why the owner's work cannot be told from its base's, if it cannot."""
        if known.unusable:
            self._unknown_base = f"Your model's work cannot be told from its base's: {known.unusable[0]}."
        elif not known.usable and not settings.no_relative:
            self._unknown_base = f"A public model that yours was tuned from would look much like it. {_NAME_THE_BASE}"

    def match_weights(self, name: str) -> None:
        found, progress = self._found, self._progress
        progress.note(f"Opening {name}")
        suspect = Suspect.open(name, self.owner, [base.model for base in self._bases])
        found.reasons += [f"Of the suspect: {note}" for note in suspect.notes]
        chosen = sampled_rows(self._secret, self._matrices, SAMPLED_WEIGHTS) if self._secret else {}
        descents, similarities, terms = [Descent() for _ in self._bases], [], []
        base_layer = functools.lru_cache(len(descents))(self._base_layer)
        with progress.bar("Comparing the weights", len(self._matrices)) as advance:
            for matrix, own, theirs in suspect.pairs(self._matrices):
                similarities.append(cosine(own, theirs))
                if chosen:
                    terms.append(weight_term(matrix, chosen[matrix], own, theirs))
                for at, descent in enumerate(descents):
                    public = base_layer(at, matrix.layer).get(matrix.name)
                    if public is not None and public.shape == own.shape:
                        descent.add(own, theirs, public)
                advance(1)
        self._judge_weights(suspect, similarities, descents)
        if suspect.base_is_assumed and found.origin == "base":
            found.origin = None
            found.because = (
                "It is an adapter, and the model that it was trained on, which may be yours, is not at hand."
            )
        if not self._secret:
            return
        tests = [MarkTest("weights", None, tuple(terms))] if terms else []
        # The later tests are counted even if they are not needed.
        count = 2 + 2 * len(self._layers)
        self._test_marks(tests, count)
        if any(mark.found for mark in found.marks):
            found.not_tried.append("states and outputs: the weights already name a customer")
        else:
            self._test_marks(self._behaviour_of(suspect, bool(similarities)), count)

    def match_text(self, server: Server) -> Generator | None:
        found, owner = self._found, self.owner
        if self._bases and not self._unknown_base and not any(map(self._is_near, range(len(self._bases)))):
            # The true base would differ from this one wherever the owner's model does, and pass for it.
            self._unknown_base = FAR_FROM_BASE
        found.because = self._unknown_base
        if self._unknown_base and not self._secret:
            return None
        if self._secret:
            found.not_tried.append(untested := "marks: the server stopped before its text was sampled")
        generator = open_generator(server, self._settings)
        probe = TextProbe(owner, generator, self._rows)
        if not self._unknown_base:
            self._judge_text(probe)
        if self._secret:
            found.not_tried.remove(untested)
            if self._fits(copies=2):
                rows, sampled, stopped = probe.sample(self._settings.tokens, self._progress)
                found.reasons += [stopped] if stopped else []
                found.mark_tokens = sum(map(len, rows)) - sum(sampled.starts)
                tests = self._behaviour(rows, sampled, None) if rows else []
                self._test_marks(tests, len(tests))
        return generator

    def _base_layer(self, base: int, index: int) -> dict[str, torch.Tensor]:
        weights = self._bases[base].weights
        return weights.layer(index).state_dict() if index < weights.architecture.depth else {}

    def _is_near(self, base: int) -> bool:
        index = self.owner.architecture.depth // 2
        own, public = self.owner.weights.layer(index).state_dict(), self._base_layer(base, index)
        names = [each.name for each in self._matrices if each.layer == index and each.name in public]
        similarities = [cosine(own[name], public[name]) for name in names if own[name].shape == public[name].shape]
        return bool(relatedness(similarities, unrelated_embedding=False))

    def _judge_text(self, probe: TextProbe) -> None:
        found, own = self._found, self.owner.weights

        def passes(name: str, model: Weights, rivals: Sequence[Weights], rates: Rates) -> bool | None:
            self._progress.note(f"Asking the server what {name} would say")
            earlier = len(found.text_tests)
            for standing in probe.test(name, model, rivals, rates):
                found.text_tests[earlier:] = [standing]
            return found.text_tests[-1].passed if len(found.text_tests) > earlier else None

        if yours := passes(self._settings.model, own, [base.weights for base in self._bases], YOURS):
            where = "where your model and its base disagree" if self._bases else "where the next token is open"
            found.origin, found.because = "yours", f"On prompts {where}, it answers as your model does."
        elif any(passes(base.name, base.weights, [own], BASE) for base in self._bases):
            found.origin, found.because = "base", "On prompts where the two disagree, it answers as the base does."
        elif yours is None:
            found.because = "There were too few prompts on which your model stands out, or its answers were mixed."
        else:
            found.because = (
                "It does not answer as your model does, nor as a known base. It may be another model, or a copy that "
                "was tuned further or gets its prompts changed."
            )

    def _judge_weights(self, suspect: Suspect, similarities: Sequence[float], descents: Sequence[Descent]) -> None:
        found, alignment = self._found, suspect.alignment
        differs = suspect.width != self.owner.architecture.width or (alignment and alignment.outcome == "unrelated")
        related = relatedness(similarities, unrelated_embedding=bool(differs))
        found.lineage = Lineage(
            undone=alignment.changes if alignment and alignment.outcome == "aligned" else (),
            matrices=len(similarities),
            similarity=statistics.median(similarities) if similarities else None,
        )
        if related is False:
            found.origin, found.because = "unrelated", "Its weights are no version of yours, in any basis."
            if suspect.width != self.owner.architecture.width:
                found.because = "It has another width than your model. So would a copy that was narrowed or widened."
        elif related is None:
            found.because = "It has something in common with your model, but their matrices could not be made to agree."
        elif self._bases and not self._unknown_base:
            for descent in descents if found.lineage.undone else ():
                descent.drop_misaligned()
            # It is the owner's only if no base explains it.
            order = ("base", None, "yours")
            judged = [(descent.origin(), base, descent) for base, descent in zip(self._bases, descents, strict=True)]
            (found.origin, found.because), base, descent = min(judged, key=lambda each: order.index(each[0][0]))
            found.lineage = replace(found.lineage, base=base.name, slopes=descent.slopes)
        elif suspect.equals_the_owner():
            found.origin, found.because = "yours", "Its weights are your model's, value for value."
        elif self._unknown_base:
            found.because = f"Its weights are close to yours. {self._unknown_base}"
        else:
            found.origin, found.because = (
                "yours",
                "Its weights are close to yours, and you state that yours has no base.",
            )

    def _behaviour_of(self, suspect: Suspect, comparable: bool) -> list[MarkTest]:
        rows, untested = first_tokens(self._rows, self._settings.tokens), self._found.not_tried
        if not suspect.is_whole:
            untested.append("states and outputs: a GGUF file can be run only if it has your model's shape")
            return []
        if not suspect.reads_like_the_owner(rows):
            untested.append("states and outputs: the suspect has another tokenizer; serve it, and match its address")
            return []
        turned = suspect.alignment is not None and suspect.alignment.outcome == "aligned"
        theirs, own = suspect.weights.architecture, self.owner.architecture
        if not self._fits(copies=2 + (1 + turned) * theirs.parameters / own.parameters):
            return []
        rows = [row[: theirs.context_length] for row in rows]
        self._found.mark_tokens = sum(map(len, rows))
        outputs = Runner(StitchedModel.whole(suspect.weights))
        if not comparable or theirs.depth < len(self._layers) or theirs.width != own.width:
            untested.append("states: the suspect's layers have another shape than yours")
            return self._behaviour(rows, outputs, None)
        return self._behaviour(rows, outputs, Runner(StitchedModel.whole(suspect.aligned)) if turned else outputs)

    def _behaviour(self, rows: Sequence[Row], outputs: Runner | SampledText, states: Runner | None) -> list[MarkTest]:
        assert self._secret
        # Outputs show each weight only faintly, so take as many as the number of patterns to draw allows.
        most = min(16 * SAMPLED_WEIGHTS, max(SAMPLED_WEIGHTS, 2**32 // len(self._found.marks)))
        chosen = sampled_rows(self._secret, self._matrices, most)
        tests = BehaviourTests(Runner(StitchedModel.whole(self.owner.weights)), self._secret, self._layers, chosen)
        with self._progress.bar("Comparing what it computes with what your model does", sum(map(len, rows))) as advance:
            return tests.of(rows, outputs, states, advance)

    def _test_marks(self, tests: Sequence[MarkTest], count: int) -> None:
        """Keep each customer's strongest test. `count` is how many tests there are in all."""
        assert self._secret
        marks = self._found.marks
        if not tests:
            return
        with self._progress.bar("Looking for each customer's mark", len(marks)) as advance:
            for at, earlier in enumerate(marks):
                new = find_mark(tests, self._secret, earlier.customer, count * len(marks))
                marks[at] = earlier if earlier.z is not None and earlier.z > (new.z or 0) else new
                advance(1)

    def _fits(self, copies: float) -> bool:
        architecture = self.owner.architecture
        needed = copies * architecture.parameters * architecture.dtype.itemsize
        if not (fits := needed <= 0.8 * free_bytes(architecture.device)):
            fix = "try another --device, or --dtype bfloat16"
            self._found.not_tried.append(f"states and outputs: they need about {needed / 2**30:,.0f} GiB; {fix}")
        return fits
