"""An owner who marks answers, and the students that are trained on them. Each is made once."""

import functools
import random

import holdback
from benchmarks.common import WORK
from benchmarks.finetunes import CPU
from benchmarks.trace_models import made, train
from holdback.core.cache import Cache
from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import SILENT
from holdback.data import load_corpus
from holdback.decide.distillation.answers import Answer, AnswerSource, Prompts, within_quota
from holdback.decide.distillation.measures import Disagreement, ExactDivergence
from holdback.decide.distillation.search import Tutor, first_recipe
from holdback.decide.distillation.student import Student, objective_for
from holdback.guarding.text_mark import read_text_mark
from holdback.model.decoding import AnswerRequest
from holdback.model.opening import open_model
from holdback.model.stitching import StitchedModel
from holdback.trace.marks.patterns import Secret
from holdback.trace.marks.sampling import sample_answers
from holdback.trace.marks.text_contexts import CONTEXT_TESTS, Contexts
from holdback.trace.marks.text_evidence import Expectation
from holdback.trace.marks.text_tokens import Answers
from holdback.training.queries import prompt_of
from holdback.training.trainee import Hardware, Trainee
from tests.guard.servers import key_of, keyed
from tests.support.gguf_files import write_gguf
from tests.support.llama_server import llama_server
from tests.support.suspects import load

SECRET = "a secret for the benchmarks alone"
CUSTOMERS = [f"key-{number}" for number in range(100)]
ANSWER_TOKENS = 64
SCORING_ROWS = 48
EVIDENCE_TOKENS = 4096
SAMPLERS = {"uncut": {"top_k": 0, "top_p": 1, "min_p": 0}, "default": {}}
HARDWARE = Hardware(ProcessGroup(CPU))
KEY_LIMITS = "quota = 1_000_000, requests_per_minute = 100_000"


def opened(name):
    return open_model(str(name), LoadOptions(device="cpu"))


class Owner:
    """The rows that it was not tuned on are shared out: to score students, to mark and match, and to the thief."""

    def __init__(self, name, path, base, unseen, rate):
        self.name, self.path, self.base, self.rate = name, str(path), base, rate
        self.model = opened(self.path)
        self.work = WORK / "text-mark" / self.name
        self._cache = Cache(self.work / "answers", self.work)
        lines = unseen.read_text().splitlines(keepends=True)
        self.work.mkdir(parents=True, exist_ok=True)
        self.data, self._others = self.work / "owner.jsonl", self.work / "others.jsonl"
        self.data.write_text("".join(lines[: len(lines) // 5]))
        self._others.write_text("".join(lines[len(lines) // 5 :]))

    @functools.cached_property
    def mark_folder(self):
        if not (self.work / "mark" / "result.json").exists():
            holdback.mark(self.path, text=True, data=self.data, out=self.work / "mark")
        return self.work / "mark"

    @functools.cached_property
    def mark(self):
        return read_text_mark(self.mark_folder)

    @functools.cached_property
    def _examples(self):
        corpus = load_corpus([self._others], self.model.tokenizer, rows=2000, max_tokens=128, seed=0)
        return [each for each in corpus.examples if 0 < each.answer_start < min(len(each.ids), 64)]

    @property
    def prompts(self):
        return [tuple(prompt_of(each)) for each in self._examples[SCORING_ROWS:]]

    def clean_rows(self, tokens):
        """Public answers to prompts of the same kind, which the thief did not ask."""
        rows = []
        for each in reversed(self._examples):
            if sum(row.tokens for row in rows) < tokens:
                rows.append(Answer(each.ids[: each.answer_start], each.ids[each.answer_start :]))
        return rows

    def answers(self, key, tokens, *, greedy=False):
        """With the key's bias, and no server. None is no mark."""
        prompts = self.prompts
        random.Random(key).shuffle(prompts)
        bias = self.mark.bias(SECRET, key) if key else None
        request = AnswerRequest(max_tokens=ANSWER_TOKENS, greedy=greedy, logit_bias=bias)
        return self.source(f"{key}-{greedy}", request, asked=prompts).worth(tokens)

    def source(self, name, request, asked, scoring=(), model=None):
        prompts = Prompts(scoring=scoring, asked=asked, usual_tokens=ANSWER_TOKENS)
        return AnswerSource(model or self.model, prompts, request, self._cache / name, SILENT)

    def student(self, name, answers, start=None, passes=2, objective=objective_for):
        """The folder of the base, or of `start`, after it is tuned whole on what `answers()` gives."""

        def teach(network):
            train(opened(start or self.base), network, objective(list(answers()) * passes), self.rate, "0")

        return self.changed(name, start or self.base, teach)

    def lora_student(self, name, answers):
        """As `plan` trains one, in a single pass."""

        def teach(network):
            student, lessons = Student.named(self.base, self.model), answers()
            tutor = Tutor(
                student=student,
                measure=None,
                hardware=HARDWARE,
                cache=self._cache / name,
                progress=SILENT,
                seed=0,
                samples_vocabulary=True,
            )
            trained = tutor.train(lessons, sum(each.tokens for each in lessons), first_recipe(student, passes=1))
            network.load_state_dict(trained.gather(), strict=False)

        return self.changed(name, self.base, teach)

    def changed(self, name, source, change):
        return made(f"{self.name}-{name}", str(source), change)

    def evidence(self, student):
        """What `match` tests for the text mark in a student's weights: counts, shift and contrast."""
        expectation, contexts = self._expected
        weights = opened(student).weights
        return [expectation.against_weights(weights), *contexts.against_weights(weights)]

    def findings(self, student):
        """For each key, its finding in each of those tests, with `match`'s correction."""
        evidence, secret = self.evidence(student), Secret(SECRET.encode())
        tests = 2 + CONTEXT_TESTS + 2 * self.model.architecture.depth
        return [[each.finding(secret, name, tests * len(CUSTOMERS)) for each in evidence] for name in CUSTOMERS]

    @functools.cached_property
    def _expected(self):
        tokens, bases = EVIDENCE_TOKENS, [opened(self.base).weights]
        corpus = load_corpus(
            [self.data], self.model.tokenizer, rows=tokens, max_tokens=128, seed=0, token_limit=2 * tokens
        )
        answers = Answers.of(corpus.examples, tokens)
        expectation = Expectation(self.model, answers, bases)
        if (missing := tokens - len(answers.tokens)) > 0:
            answers += sample_answers(self.model, [prompt_of(each) for each in corpus.examples], missing, 0, SILENT)
        return expectation, Contexts(self.model, answers, bases)

    def recovery(self, student, *, greedy=False):
        """The share that is closed of the base's KL, or of its disagreement on greedy answers."""
        measure, start = self._measure(greedy)
        return 1 - self._gap(measure, student) / start

    @functools.cache  # noqa: B019
    def _measure(self, greedy):
        prompts = [tuple(prompt_of(each)) for each in self._examples[:SCORING_ROWS]]
        request = AnswerRequest(max_tokens=ANSWER_TOKENS, greedy=greedy, seed=-1)
        answers = self.source(f"scoring-{greedy}", request, prompts, scoring=prompts).for_scoring()
        measure = (Disagreement if greedy else ExactDivergence)(
            self.model, Student.named(self.base, self.model), answers
        )
        return measure, self._gap(measure, self.base)

    def _gap(self, measure, name):
        whole = StitchedModel.whole(opened(name).weights)
        return float(measure.gaps(Trainee.of(whole, (), HARDWARE)).sum())

    def through_the_guard(self, key, tokens, sampler):
        """What a key's quota buys from llama.cpp behind `guard --mark`, read back from its text."""
        tokenizer = self.model.tokenizer

        def ask():
            prompts = self.prompts
            random.Random(key).shuffle(prompts)
            answers = []
            with (
                self.served(self.path) as url,
                keyed(url, self.work, {key: KEY_LIMITS}, mark=str(self.mark_folder)) as client,
            ):
                for prompt in prompts:
                    body = {"prompt": tokenizer.decode(prompt), "max_tokens": ANSWER_TOKENS, "temperature": 1}
                    reply = client.post("/v1/completions", json=body | SAMPLERS[sampler], headers=key_of(key))
                    if reply.status_code == 500:
                        # llama.cpp fails an answer that is not UTF-8, as a few of this model's are.
                        continue
                    choice = reply.raise_for_status().json()["choices"][0]
                    end = [tokenizer.eos_token_id] if choice["finish_reason"] == "stop" else []
                    answers.append(Answer(prompt, (*tokenizer.encode(choice["text"]), *end)))
                    if sum(each.tokens for each in answers) >= tokens:
                        break
            return answers

        return within_quota(self._cache.once(f"guard-{key}-{tokens}-{sampler}", list[Answer], ask), tokens)

    def served(self, folder):
        model = opened(folder)
        return llama_server(write_gguf(load(folder), model.tokenizer, self.work / "served.gguf"), "--ctx-size", "512")
