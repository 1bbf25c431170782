"""One match of the owner's model against a suspect, from settings to result."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from holdback.attacks.base_models import find_bases
from holdback.data import check_sources
from holdback.defences.mark_evidence import (
    SAMPLED_WEIGHTS,
    BehaviourTests,
    MarkTest,
    Runner,
    SampledText,
    find_mark,
    sampled_rows,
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
from holdback.provenance.comparison import Ancestors, WeightComparison, similarity_to_ancestor
from holdback.provenance.decision import (
    Ancestry,
    Decision,
    decide_from_text,
    decide_from_weights,
    exact_slopes,
    text_cannot_decide,
    with_marks,
)
from holdback.provenance.explanation import explain
from holdback.provenance.relation import compare_with_server, relate
from holdback.provenance.suspect import Suspect, open_suspect
from holdback.provenance.texts import BASE, YOURS, Rates, TextProbe
from holdback.results.common import ModelSummary, Versions
from holdback.results.endpoint import Traffic
from holdback.results.match import Comparison, Lineage, MarkFinding, MatchResult, TextTest
from holdback.run.progress import Progress
from holdback.servers.address import Address
from holdback.servers.dialects.base import HARMLESS_CAP
from holdback.servers.failures import Stopped
from holdback.servers.generation import Generator, open_generator
from holdback.servers.session import Server, suspect_server
from holdback.servers.vocabulary import Vocabulary
from holdback.settings.common import VictimSettings
from holdback.settings.trace import MatchSettings
from holdback.web.keys import Keys

_PROMPT_TOKENS = 16_384


@dataclass
class _Findings:
    """What is known so far. A server may stop answering at any point, and the rest still holds."""

    decision: Decision | None = None
    detail: str = ""
    """The error that the decision refers to, if there is one."""
    marks: list[MarkFinding] = field(default_factory=list)
    mark_tokens: int = 0
    lineage: Lineage | None = None
    text_tests: list[TextTest] = field(default_factory=list)
    comparison: Comparison | None = None
    reasons: list[str] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list)
    bases: tuple[str, ...] = ()
    private_bases: tuple[str, ...] = ()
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
    assert found.decision
    decision = with_marks(found.decision, found.marks)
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
        origin=decision.origin,
        origin_code=decision.code,
        origin_reason=explain(decision, found.detail),
        marks=tuple(found.marks),
        mark_tokens=found.mark_tokens,
        bases=found.bases,
        private_bases=found.private_bases,
        lineage=found.lineage,
        text_tests=tuple(found.text_tests),
    )


def _match_server(
    case: "_Case | None", address: Address, settings: MatchSettings, found: _Findings, progress: Progress
) -> None:
    layer, tokens = open_served(case.owner if case else settings.model, settings, progress)
    assert layer
    generator = None
    with suspect_server(address, settings, Vocabulary(tokens)) as server:
        if case is None:
            found.decision = Decision(None, "last_layer_only")
        else:
            try:
                generator = case.match_text(server)
            except Stopped as stop:
                if found.decision is None or found.decision.origin is None:
                    found.decision, found.detail = Decision(None, "server_stopped"), str(stop)
        has_origin = found.decision is not None and found.decision.origin is not None
        dialect = server.metadata.dialect
        if has_origin and generator and generator.top_k < HARMLESS_CAP and dialect and dialect.name == "guard":
            found.not_tried.append("last layer: the server is behind a guard, which gives no whole output vectors")
        else:
            try:
                found.comparison = compare_with_server(layer, server, settings, progress)
            except Stopped as stop:
                found.reasons.append(str(stop))
    if server.vocabulary.misfits:
        found.reasons.append("The server's tokens are not those of the model's tokenizer.")
    found.served_model, found.traffic = server.metadata.model, server.traffic


def _find_ancestors(owner: Model, settings: MatchSettings, rows: Sequence[Row], progress: Progress) -> Ancestors:
    # Every ancestor is a control, public or not, and in spite of --no-base: leaving one out would accuse its users.
    named = VictimSettings(model=settings.model, base=settings.base, other_bases=settings.other_bases)
    known = find_bases(owner, named, rows, progress)
    ancestry: Ancestry
    if known.unusable:
        ancestry = "unusable"
    elif known.usable:
        ancestry = "known"
    elif settings.no_relative:
        ancestry = "none"
    else:
        ancestry = "not_named"
    return Ancestors(ancestry, known.usable, "; ".join(known.unusable))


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
        self._ancestors = _find_ancestors(owner, settings, self._rows, progress)
        found.bases = tuple(base.name for base in self._ancestors.usable)
        found.private_bases = tuple(base.name for base in self._ancestors.usable if not base.is_public)
        found.detail = self._ancestors.why_unusable

    def match_weights(self, name: str) -> None:
        found = self._found
        self._progress.note(f"Opening {name}")
        nearest_first = list(self._ancestors.usable)
        if len(nearest_first) > 1:
            nearest_first.sort(key=lambda base: similarity_to_ancestor(self.owner, base), reverse=True)
        suspect = open_suspect(name, self.owner, [base.model for base in nearest_first])
        found.reasons += [f"Of the suspect: {note}" for note in suspect.notes]
        comparison = WeightComparison(suspect, self._ancestors, self._secret, self._progress)
        found.decision = decide_from_weights(comparison.evidence())
        found.lineage = comparison.lineage()
        if control := found.decision.control:
            found.lineage = replace(found.lineage, base=control.name, slopes=exact_slopes(control))
        if not self._secret:
            return
        tests = [MarkTest("weights", None, tuple(comparison.mark_terms))] if comparison.mark_terms else []
        # The later tests are counted even if they are not needed.
        count = 2 + 2 * len(self._layers)
        self._test_marks(tests, count)
        if any(mark.found for mark in found.marks):
            found.not_tried.append("states and outputs: the weights already name a customer")
        else:
            self._test_marks(self._behaviour_of(suspect, comparable=found.lineage.matrices > 0), count)

    def match_text(self, server: Server) -> Generator | None:
        found, owner = self._found, self.owner
        similarities = [similarity_to_ancestor(owner, base) for base in self._ancestors.usable]
        found.decision = text_cannot_decide(self._ancestors.ancestry, similarities)
        if found.decision and not self._secret:
            return None
        untested = "marks: the server stopped before its text was sampled"
        if self._secret:
            found.not_tried.append(untested)
        generator = open_generator(server, self._settings)
        probe = TextProbe(owner, generator, self._rows)
        if found.decision is None:
            found.decision = self._test_text(probe)
        if self._secret:
            found.not_tried.remove(untested)
            if self._fits(copies=2):
                rows, sampled, stopped = probe.sample(self._settings.tokens, self._progress)
                if stopped:
                    found.reasons.append(stopped)
                found.mark_tokens = sum(map(len, rows)) - sum(sampled.starts)
                tests = self._behaviour(rows, sampled, None) if rows else []
                self._test_marks(tests, len(tests))
        return generator

    def _test_text(self, probe: TextProbe) -> Decision:
        tests, own, bases = self._found.text_tests, self.owner.weights, self._ancestors.usable

        def passes(name: str, model: Weights, rivals: Sequence[Weights], rates: Rates) -> bool | None:
            self._progress.note(f"Asking the server what {name} would say")
            earlier = len(tests)
            # The standing is kept as it goes, since the server may stop.
            for standing in probe.test(name, model, rivals, rates):
                tests[earlier:] = [standing]
            return tests[-1].passed if len(tests) > earlier else None

        like_yours = passes(self._settings.model, own, [base.weights for base in bases], YOURS)
        like_a_base = False
        if not like_yours:
            like_a_base = any(passes(base.name, base.weights, [own], BASE) for base in bases)
        return decide_from_text(like_yours=like_yours, like_a_base=like_a_base)

    def _behaviour_of(self, suspect: Suspect, *, comparable: bool) -> list[MarkTest]:
        rows, untested = first_tokens(self._rows, self._settings.tokens), self._found.not_tried
        if suspect.weights is None:
            untested.append("states and outputs: the suspect cannot be run here; serve it, and match its address")
            return []
        if not suspect.reads_like_the_owner(rows):
            untested.append("states and outputs: the suspect has another tokenizer; serve it, and match its address")
            return []
        turned = suspect.aligned if suspect.alignment and suspect.alignment.outcome == "aligned" else None
        theirs, own = suspect.weights.architecture, self.owner.architecture
        versions = 2 if turned else 1
        if not self._fits(copies=2 + versions * theirs.parameters / own.parameters):
            return []
        rows = [row[: theirs.context_length] for row in rows]
        self._found.mark_tokens = sum(map(len, rows))
        outputs = Runner(StitchedModel.whole(suspect.weights))
        if not comparable or theirs.depth < len(self._layers) or theirs.width != own.width:
            untested.append("states: the suspect's layers have another shape than yours")
            return self._behaviour(rows, outputs, None)
        return self._behaviour(rows, outputs, Runner(StitchedModel.whole(turned)) if turned else outputs)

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
