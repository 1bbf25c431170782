"""The price of a copy from answers, beside a plain transformers loop, and the speed of sampling beside `generate`.

`--data` is the file of instructions that `benchmarks/finetunes.py` takes.
"""

import functools
import random
import statistics
import time
from dataclasses import asdict, replace
from unittest import mock

import torch

from benchmarks.common import WORK, parser, run_part, step, timed
from benchmarks.finetunes import ROW_TOKENS, finetune
from holdback.core.cache import Cache
from holdback.core.option_groups import BaseOptions, LoadOptions
from holdback.core.progress import SILENT
from holdback.data import load_corpus
from holdback.decide.distillation.forecast import DistilForecast
from holdback.decide.distillation.run import distil
from holdback.decide.distillation.settings import QUICK_TOKENS, DistilSettings
from holdback.decide.distillation.student import Student
from holdback.model.base_models import find_bases
from holdback.model.decoding import AnswerRequest, decode, end_tokens
from holdback.model.opening import open_model
from holdback.model.packing import pack_for_decoding
from holdback.model.stitching import StitchedModel, assemble
from holdback.training.queries import prompt_of
from tests.support import plain_student

# name: the settings of holdback's run, and the plain loop's learning rates. It is credited with the best of them.
SMALL = (DistilSettings(tokens=32_000, scoring_rows=24, enough=0.5), (1e-3, 3e-3))
LARGE = (DistilSettings(tokens=QUICK_TOKENS, quick=True), (3e-4,))
CASES = {
    "small-light": (replace(SMALL[0], enough=0.75), SMALL[1]),
    "small-heavy": SMALL,
    "example": LARGE,
    "distilgpt2-full": LARGE,
}


class Case:
    def __init__(self, name, data):
        model, rows = "examples/adapter", "examples/data.jsonl"
        if name != "example":
            folder = finetune(name, data)
            model, rows = str(folder / "model"), str(folder / "unseen.jsonl")
        self.name = name
        self.settings, self.rates = CASES[name]
        self.cache = Cache(WORK / "distil" / name, WORK)
        self.victim = open_model(model, LoadOptions(device="cpu"))
        self.examples = load_corpus([rows], self.victim.tokenizer, rows=1000, max_tokens=ROW_TOKENS, seed=0).examples
        bases = find_bases(self.victim, BaseOptions(), [each.ids for each in self.examples[:8]], SILENT)
        self.student = Student.of_base(bases.usable[0])

    def distil(self, settings):
        return distil(self.victim, self.student, self.examples, settings, self.cache)

    def curve(self):
        return asdict(self.distil(self.settings))

    def plain(self):
        curve = step(f"distil/curve/{self.name}", self.curve)["curve"]
        scoring, answers = plain_student.cached_answers(self.cache, self.settings.rows_to_score)
        teacher, start = (assemble(StitchedModel.whole(each.weights)) for each in (self.victim, self.student))
        recovery = plain_student.recovery_of(teacher, start, scoring)

        def at(tokens):
            return {rate: recovery(plain_student.train(start, answers, tokens, rate)) for rate in self.rates}

        quotas = [point["tokens"] for point in curve]
        return {each: step(f"distil/plain/{self.name}-{each}", functools.partial(at, each)) for each in quotas}

    def forecast(self):
        settings = replace(self.settings, tokens=QUICK_TOKENS)
        # The forecast times its steps by the clock, which other load on the machine would move.
        with mock.patch("time.perf_counter", time.process_time):
            forecast = DistilForecast(self.victim, self.student).seconds(settings)
        seconds, result = timed(lambda: self.distil(settings))
        return {"forecast": forecast, "seconds": seconds, "recovery": result.curve[-1].recovery}

    def shared_prefix(self):
        opening = [token for example in self.examples[-32:] for token in example.ids]
        return self.sampling(tuple(opening[:100]))

    def few_prompts(self):
        return self.sampling(count=32)

    def sampling(self, prefix=(), count=128):
        prompts = [(*prefix, *prompt_of(example)) for example in self.examples[:count]]
        by_length = sorted(prompts, key=len)
        ends = sorted(end_tokens(self.victim))
        length = self.settings.answer_tokens

        def ours(network):
            generators = [random.Random(row) for row in range(count)]
            request = AnswerRequest(max_tokens=length)
            answers = decode(self.victim, pack_for_decoding(network), prompts, generators, request)
            return sum(len(answer.ids) for answer in answers)

        def generate_batch(network, batch):
            longest = max(map(len, batch))
            ids = torch.tensor([[0] * (longest - len(prompt)) + list(prompt) for prompt in batch])
            mask = torch.arange(longest) >= torch.tensor([[longest - len(prompt)] for prompt in batch])
            settings = {"do_sample": True, "top_k": 0, "eos_token_id": ends, "pad_token_id": ends[0]}
            written = network.generate(input_ids=ids, attention_mask=mask.long(), max_new_tokens=length, **settings)
            rows = written[:, longest:].tolist()
            return sum(next((at + 1 for at, token in enumerate(row) if token in ends), len(row)) for row in rows)

        def with_generate(size, network):
            torch.manual_seed(0)
            return sum(generate_batch(network, by_length[first : first + size]) for first in range(0, count, size))

        def rate(write):
            network = assemble(StitchedModel.whole(self.victim.weights)).eval()
            seconds, tokens = timed(lambda: write(network))
            return tokens / seconds

        own = [rate(ours)]
        peer = {}
        for size in (count // 4, count // 2, count):
            peer[size] = rate(functools.partial(with_generate, size))
            own.append(rate(ours))
        median = statistics.median(own)
        return {"holdback": median, "generate": peer, "ratio": median / max(peer.values())}


def for_each_case(measure):
    command = parser(__doc__)
    command.add_argument("names", nargs="*", default=list(CASES), help=", ".join(CASES))
    arguments = command.parse_args()
    for name in arguments.names:
        step(f"distil/{measure.__name__}/{name}", functools.partial(measure, Case(name, arguments.data[0])))


def curve():
    """Recovery against tokens."""
    for_each_case(Case.curve)


def plain():
    """The whole base, trained for one pass over the text of the same answers, and scored on the same rows."""
    for_each_case(Case.plain)


def forecast():
    """A run of 2,000 tokens beside its forecast. Run it first, since the other parts leave their work in its cache."""
    for_each_case(Case.forecast)


def sampling():
    """Tokens of answers a second, to the same 128 prompts at temperature 1.

    `generate` gets the prompts sorted by length, and is credited with the best of three batch sizes. holdback runs
    before and after each of those, and is credited with its median, the packing of its weights included.
    """
    for_each_case(Case.sampling)


def few_prompts():
    """The same, with 32 prompts."""
    for_each_case(Case.few_prompts)


def shared_prefix():
    """The same, with 100 tokens before every prompt, as a system prompt would be."""
    for_each_case(Case.shared_prefix)


if __name__ == "__main__":
    run_part(__doc__, forecast, curve, plain, sampling, few_prompts, shared_prefix)
