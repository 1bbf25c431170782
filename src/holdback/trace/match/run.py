"""One match of the owner's model against a suspect, from its options to its result."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from holdback.auditing.result import Traffic
from holdback.auditing.served import open_beside_server, open_served
from holdback.auditing.server.session import Server, checked_address, suspect_server
from holdback.auditing.server.vocabulary import Vocabulary
from holdback.core.errors import HoldbackError, InputError
from holdback.core.progress import Progress
from holdback.core.results import ModelSummary, Versions
from holdback.core.words import counted
from holdback.data import check_sources
from holdback.dialects.base import HARMLESS_CAP
from holdback.dialects.replies import Stopped
from holdback.dialects.transport import Address
from holdback.guarding.keys_editing import names_to_trace
from holdback.model.batches import Row
from holdback.model.devices import free_bytes
from holdback.model.gguf_file import is_gguf
from holdback.model.inputs import read_corpus
from holdback.model.opening import Model, open_model
from holdback.model.stitching import StitchedModel
from holdback.model.weights import Weights
from holdback.trace.marks.evidence import (
    SAMPLED_WEIGHTS,
    BehaviourTests,
    MarkTest,
    Runner,
    SampledText,
    find_mark,
    sampled_rows,
)
from holdback.trace.marks.patterns import Secret, first_tokens
from holdback.trace.marks.sampling import prompts_for, retokenised, sample_answers
from holdback.trace.marks.text_contexts import CONTEXT_TESTS, Contexts
from holdback.trace.marks.text_evidence import Expectation, evidence_in_text
from holdback.trace.marks.text_run import FEWEST_TOKENS
from holdback.trace.marks.text_tokens import Answers, markable_tokens
from holdback.trace.marks.weights import layer_matrices
from holdback.trace.match.ancestors import find_controls, similarity_to_ancestor
from holdback.trace.match.comparison import WeightComparison
from holdback.trace.match.decision import (
    OriginDecision,
    decide_from_text,
    decide_from_weights,
    exact_slopes,
    text_cannot_decide,
    with_marks,
)
from holdback.trace.match.explanation import explain
from holdback.trace.match.relation import compare_with_server, relate
from holdback.trace.match.result import Comparison, Lineage, MarkFinding, MatchResult, TextTest
from holdback.trace.match.suspect import Suspect, is_text_file, open_suspect
from holdback.trace.match.texts import BASE, YOURS, Generator, Rates, TextProbe, open_generator
from holdback.trace.options import EVIDENCE_TOKENS, FILE_TOKENS, MOST_TEXT_TOKENS, MatchOptions
from holdback.training.queries import prompt_of

_PROMPT_TOKENS = 16_384
_PROMPT_ALLOWANCE = 2
"""How many tokens of rows are read for each token of answers that is wanted."""
_FILE_ROW_TOKENS = 1024
_TEXT_LOOKS = 2
_WORTH_MORE_TEXT = 2.0
"""Four times the text doubles z, so a mark that is fainter than this would hardly be found then either."""
_FEWEST_TEXT_TOKENS = 2000
"""Even marked answers themselves need about so many to name a customer."""
_CONTROL_TOKENS = 4096
_MARKED_DATA = 3.5
"""The z from which --data itself is taken to carry a mark. Unmarked text passes it once in 4,000."""


@dataclass
class _Findings:
    """What is known so far. A server may stop answering at any point, and the rest still holds."""

    decision: OriginDecision | None = None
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


def suspect_address(options: MatchOptions) -> Address | None:
    """None for a suspect that is not a server."""
    if not options.is_server:
        return None
    address = checked_address(options.url, options.server)
    if not address.loopback and not options.data.sources and not is_gguf(options.model):
        raise InputError(
            "The built-in text is public, so a suspect's server could recognise it and answer with another model",
            "Give --data. Stretches of it are sent as prompts, so take text that is not private and does not name you.",
        )
    return address


def match_suspect(options: MatchOptions, address: Address | None, progress: Progress) -> MatchResult:
    if not options.tests_marks and is_text_file(options.url):
        raise InputError(
            f"{options.url} is a file of text, in which only a customer's mark can be found",
            "Name the customers with --keys or --customer. If it is a model, give its folder.",
        )
    secret = Secret.from_environment(options.keys) if options.tests_marks else None
    customers = _customers(options, secret) if secret else []
    check_sources(options.data.sources, options.data.reading)
    found = _Findings(marks=[MarkFinding(customer=name) for name in customers])
    owner = _open_owner(options, progress)
    case = _Case(owner, options, secret, found, progress) if owner else None
    if address:
        _match_server(case, address, options, found, progress)
    elif case and is_text_file(options.url):
        case.match_file(options.url)
    elif case:
        case.match_weights(options.url)
    return _result(options, owner.summary if owner else None, found)


def _customers(options: MatchOptions, secret: Secret) -> list[str]:
    listed = [] if options.keys is None else names_to_trace(options.keys, secret.value.decode())
    return list(dict.fromkeys([*options.customer, *listed]))


def _open_owner(options: MatchOptions, progress: Progress) -> Model | None:
    """None for a GGUF file, of which only the last layer is used."""
    if is_gguf(options.model):
        if options.is_server and not (options.tests_marks or options.base.names or options.base.none):
            return None
        raise InputError(
            f"Your model, {options.model}, is a GGUF file, which can only be matched with a server's last layer",
            "Give the Hugging Face folder that it was converted from.",
        )
    if options.is_server:
        return open_beside_server(options.model, options.loading.with_base(options.base), progress)
    progress.note(f"Opening {options.model}")
    loading = replace(options.loading.with_base(options.base), stream=True)
    # Rounding in bfloat16 is as large as a mark.
    return open_model(options.model, replace(loading, dtype=options.loading.dtype.replace("auto", "float32")))


def _result(options: MatchOptions, model: ModelSummary | None, found: _Findings) -> MatchResult:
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
    if decision.origin != "yours":
        found.not_tried.append("distillation: a model that learnt from unmarked, few or cleaned answers shows nothing")
    origin_reason = explain(decision, found.detail)
    return MatchResult(
        command=options.command("match"),
        versions=Versions.installed(),
        not_tried=tuple(found.not_tried),
        settings=options.settings(),
        model=model,
        served_model=found.served_model,
        relation=relation,
        margin=margin,
        comparison=found.comparison,
        reasons=tuple(reason for reason in dict.fromkeys(found.reasons) if reason != origin_reason),
        traffic=found.traffic,
        origin=decision.origin,
        origin_code=decision.code,
        origin_reason=origin_reason,
        marks=tuple(found.marks),
        mark_tokens=found.mark_tokens,
        bases=found.bases,
        private_bases=found.private_bases,
        lineage=found.lineage,
        text_tests=tuple(found.text_tests),
    )


def _match_server(
    case: "_Case | None", address: Address, options: MatchOptions, found: _Findings, progress: Progress
) -> None:
    layer, tokens = open_served(
        case.owner if case else options.model, options.loading.with_base(options.base), progress
    )
    assert layer
    generator = None
    with suspect_server(address, options.server, Vocabulary(tokens), options.seed) as server:
        if case is None:
            found.decision = OriginDecision(None, "last_layer_only")
        else:
            try:
                generator = case.match_text(server)
            except Stopped as stop:
                if found.decision is None or found.decision.origin is None:
                    found.decision, found.detail = OriginDecision(None, "server_stopped"), str(stop)
        has_origin = found.decision is not None and found.decision.origin is not None
        dialect = server.metadata.dialect
        if has_origin and generator and generator.top_k < HARMLESS_CAP and dialect and dialect.name == "guard":
            found.not_tried.append("last layer: the server is behind a guard, which gives no whole output vectors")
        else:
            try:
                found.comparison = compare_with_server(layer, server, options, progress)
            except Stopped as stop:
                found.reasons.append(str(stop))
    if server.vocabulary.misfits:
        found.reasons.append("The server's tokens are not those of the model's tokenizer.")
    found.served_model, found.traffic = server.metadata.model, server.traffic


class _Case:
    """The owner's side of a match: the model, its bases, the text to try, and the customers' marks."""

    def __init__(
        self, owner: Model, options: MatchOptions, secret: Secret | None, found: _Findings, progress: Progress
    ) -> None:
        self.owner, self._options, self._secret, self._found, self._progress = owner, options, secret, found, progress
        self._matrices = layer_matrices(owner.weights)
        self._layers = range(max(1, owner.architecture.depth - 1))
        self._tokens = options.tokens or EVIDENCE_TOKENS
        most = max(_PROMPT_ALLOWANCE * self._tokens, _PROMPT_TOKENS)
        self._examples = read_corpus(options.data, owner, seed=options.seed, rows=most, token_limit=most).examples
        self._rows: list[Row] = [each.ids for each in self._examples]
        self._ancestors = find_controls(owner, options.base, self._rows, progress)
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
        count = 2 + _TEXT_LOOKS + CONTEXT_TESTS + 2 * len(self._layers)
        self._test_marks(tests, count)
        if self._is_named:
            found.not_tried.append("states, outputs and the text mark: the weights already name a customer")
            return
        self._test_student(suspect, count)
        self._refuse_marked_data()
        if self._is_named:
            found.not_tried.append("the other marks in states and outputs: the text mark already names a customer")
            return
        self._test_marks(self._behaviour_of(suspect, comparable=found.lineage.matrices > 0), count)
        if not self._is_named:
            self._test_contexts(suspect, count)
            self._refuse_marked_data()

    def match_file(self, name: str) -> None:
        found, owner, options = self._found, self.owner, self._options
        found.decision = OriginDecision(None, "text_only")
        file = replace(options.data, sources=(name,), max_tokens=max(options.data.max_tokens, _FILE_ROW_TOKENS))
        limit = options.tokens or FILE_TOKENS
        # The limit counts prompts too, which are not tested.
        corpus = read_corpus(file, owner, seed=options.seed, rows=limit, token_limit=_PROMPT_ALLOWANCE * limit)
        found.reasons += [f"Of the file: {note}" for summary in corpus.summaries for note in summary.notes]
        examples = corpus.examples
        if any(summary.shape != "text" for summary in corpus.summaries):
            # A row that was cut before its answer is all prompt, which the suspect did not write.
            longest = owner.row_limit(file.max_tokens)
            examples = tuple(each for each in examples if each.answer_start or len(each.ids) < longest)
        if left_out := len(corpus.examples) - len(examples):
            found.reasons.append(f"Of the file: {counted(left_out, 'row')} left out, with too long a prompt")
        answers, count = Answers.of(examples, limit), 2 + len(self._layers)
        self._test_text_mark(answers, count)
        self._test_other_marks(answers, count)
        if not self._is_named and found.mark_tokens < _FEWEST_TEXT_TOKENS:
            found.reasons.append(
                f"Only {counted(found.mark_tokens, 'token')} of its text could be tested. A mark takes about "
                f"{_FEWEST_TEXT_TOKENS:,} to show, and far more in a student's text."
            )

    def match_text(self, server: Server) -> Generator | None:
        found, owner = self._found, self.owner
        similarities = [similarity_to_ancestor(owner, base) for base in self._ancestors.usable]
        found.decision = text_cannot_decide(self._ancestors.ancestry, similarities, self._ancestors.untuned_from)
        if found.decision and not self._secret:
            return None
        untested = "marks: the server stopped before its text was sampled"
        if self._secret:
            found.not_tried.append(untested)
        generator = open_generator(server, self._options.server)
        probe = TextProbe(owner, generator, self._rows)
        if found.decision is None:
            found.decision = self._test_text(probe)
        if self._secret:
            found.not_tried.remove(untested)
            count = 1 + _TEXT_LOOKS + len(self._layers)
            answers = self._test_writer(functools.partial(self._ask_for_text, probe), count)
            self._refuse_marked_data()
            self._test_other_marks(answers, count)
        return generator

    def _ask_for_text(self, probe: TextProbe, tokens: int) -> Answers:
        rows, sampled, stopped = probe.sample(tokens, self._progress)
        if stopped:
            self._found.reasons.append(stopped)
        return Answers(rows, sampled.starts)

    @property
    def _is_named(self) -> bool:
        return any(mark.found for mark in self._found.marks)

    @property
    def _hints_at_text_mark(self) -> bool:
        return any(mark.in_text and (mark.z or 0) >= _WORTH_MORE_TEXT for mark in self._found.marks)

    def _test_writer(self, write: Callable[[int], Answers], count: int) -> Answers:
        """The text mark, in what `write` gives when it is asked for so many tokens. A faint one gets a second look."""
        answers = write(self._tokens)
        self._test_text_mark(answers, count)
        if self._options.tokens is None and not self._is_named and self._hints_at_text_mark:
            answers += write(MOST_TEXT_TOKENS - self._tokens)
            self._test_text_mark(answers, count)
        return answers

    def _test_text_mark(self, answers: Answers, count: int, suspect: Weights | None = None) -> None:
        """In answers that the suspect wrote, or with its weights in what it would write in their place."""
        self._found.mark_tokens = len(answers.tokens)
        if not answers.tokens:
            return
        self._progress.note("Counting the tokens that your model would write")
        expectation = Expectation(self.owner, answers, [base.weights for base in self._ancestors.usable])
        evidence = expectation.against_weights(suspect) if suspect else expectation.against_text()
        self._keep_strongest(evidence.finding, count)

    def _refuse_marked_data(self) -> None:
        """The evidence is free of a customer's pattern only if the text that the suspect was given is."""
        named = [mark.customer for mark in self._found.marks if mark.found and mark.in_text]
        if not named:
            return
        assert self._secret
        rows = first_tokens(self._rows, _CONTROL_TOKENS)
        control = evidence_in_text(self.owner, rows, [0] * len(rows))
        for customer in named:
            if control.z(self._secret, customer) >= _MARKED_DATA:
                raise InputError(
                    f"The text in --data carries the mark of {customer}, so any suspect that repeats its prompts "
                    "would seem to carry it too",
                    "Give --data with no marked answers in it, such as the rows that you tuned on.",
                )

    def _test_other_marks(self, answers: Answers, count: int) -> None:
        """Text shows them only faintly, and their tests cost most."""
        answers = answers.first(self._tokens)
        if self._is_named:
            self._found.not_tried.append("the other marks: the text mark already names a customer")
        elif answers.tokens and self._fits(copies=2):
            self._test_marks(self._behaviour(answers.rows, SampledText(answers.starts), None), count)

    def _test_student(self, suspect: Suspect, count: int) -> None:
        untested, model = self._found.not_tried, suspect.model
        if suspect.weights is None:
            untested.append("text mark: the suspect cannot be run here; serve it, and match its address")
            return
        answers = Answers.of(self._examples, self._tokens)
        answers = replace(answers, rows=[row[: suspect.weights.architecture.context_length] for row in answers.rows])
        if suspect.reads_like_the_owner(answers.rows):
            self._test_text_mark(answers, count, suspect.weights)
            return
        if model is None:
            untested.append("text mark: the suspect has another tokenizer; serve it, and match its address")
            return
        prompts = prompts_for(model.tokenizer, [prompt_of(each) for each in self._examples], self.owner.tokenizer)
        seeds = itertools.count(self._options.seed)

        def write(tokens: int) -> Answers:
            written = sample_answers(model, prompts, tokens, next(seeds), self._progress)
            return retokenised(written, model.tokenizer, self.owner.tokenizer, self.owner.row_limit(_FILE_ROW_TOKENS))

        try:
            self._test_writer(write, count)
        except HoldbackError as error:
            untested.append(f"text mark: {error.cause}")

    def _test_contexts(self, suspect: Suspect, count: int) -> None:
        """The text mark again, position by position. For a faint one, the owner's answers fill up short data."""
        owner, weights = self.owner, suspect.weights
        answers = Answers.of(self._examples, min(self._tokens, MOST_TEXT_TOKENS))
        if weights is None or not answers.tokens or not suspect.reads_like_the_owner(answers.rows):
            return
        if len(markable_tokens(owner.tokenizer)) < FEWEST_TOKENS:
            return
        missing = min(self._tokens, MOST_TEXT_TOKENS) - len(answers.tokens)
        if missing > 0 and self._hints_at_text_mark and owner.parts.holds_all:
            prompts = [prompt_of(each) for each in self._examples]
            # A model that ends its answers at once has nothing to add.
            with suppress(InputError):
                written = sample_answers(owner, prompts, missing, self._options.seed, self._progress)
                if suspect.reads_like_the_owner(written.rows):
                    answers += written
        bases = [base.weights for base in self._ancestors.usable]
        limits = [each.architecture.context_length for each in (weights, *bases)]
        longest = min((limit for limit in limits if limit is not None), default=None)
        answers = replace(answers, rows=[row[:longest] for row in answers.rows])
        self._found.mark_tokens = max(self._found.mark_tokens, len(answers.tokens))
        self._progress.note("Comparing its log-probabilities with your model's")
        for evidence in Contexts(owner, answers, bases).against_weights(weights):
            self._keep_strongest(evidence.finding, count)

    def _test_text(self, probe: TextProbe) -> OriginDecision:
        tests, own, bases = self._found.text_tests, self.owner.weights, self._ancestors.usable

        def passes(name: str, model: Weights, rivals: Sequence[Weights], rates: Rates) -> bool | None:
            self._progress.note(f"Asking the server what {name} would say")
            earlier = len(tests)
            # The standing is kept as it goes, since the server may stop.
            for standing in probe.test(name, model, rivals, rates):
                tests[earlier:] = [standing]
            return tests[-1].passed if len(tests) > earlier else None

        like_yours = passes(self._options.model, own, [base.weights for base in bases], YOURS)
        like_a_base = False
        if not like_yours:
            like_a_base = any(passes(base.name, base.weights, [own], BASE) for base in bases)
        return decide_from_text(like_yours=like_yours, like_a_base=like_a_base)

    def _behaviour_of(self, suspect: Suspect, *, comparable: bool) -> list[MarkTest]:
        rows, untested = first_tokens(self._rows, self._tokens), self._found.not_tried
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
        if tests:
            self._keep_strongest(functools.partial(find_mark, tests), count)

    def _keep_strongest(self, find: Callable[[Secret, str, int], MarkFinding], count: int) -> None:
        """Keep each customer's strongest test. `count` is how many tests there are in all."""
        assert self._secret
        marks = self._found.marks
        with self._progress.bar("Looking for each customer's mark", len(marks)) as advance:
            for at, earlier in enumerate(marks):
                new = find(self._secret, earlier.customer, count * len(marks))
                marks[at] = earlier if earlier.z is not None and earlier.z > (new.z or 0) else new
                advance(1)

    def _fits(self, copies: float) -> bool:
        architecture = self.owner.architecture
        needed = copies * architecture.parameters * architecture.dtype.itemsize
        if not (fits := needed <= 0.8 * free_bytes(architecture.device)):
            fix = "try another --device, or --dtype bfloat16"
            self._found.not_tried.append(f"states and outputs: they need about {needed / 2**30:,.0f} GiB; {fix}")
        return fits
