"""The text mark: whom a student names, what removes the mark, and what the mark costs.

--data is a JSONL file of instructions, such as Alpaca. llama-server must be on PATH.
"""

import functools
import json
import os
import random
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import holdback
from benchmarks.common import parser, run_part, step
from benchmarks.finetunes import TUNINGS, finetune
from benchmarks.trace_models import tuned
from benchmarks.trace_students import CUSTOMERS, SECRET, Owner, opened
from holdback.decide.distillation.answers import Answer, within_quota
from holdback.decide.distillation.student import rows_of
from holdback.model.decoding import AnswerRequest
from holdback.trace.marks.patterns import Secret
from holdback.trace.marks.text_tokens import Answers
from holdback.trace.options import SECRET_VARIABLE
from tests.support import hostile, removal
from tests.support.suspects import load

TOKENS = 32_000
THIEF, PARTNER = CUSTOMERS[:2]
RATES = {"small-light": 5e-4}
EXAMPLES = Path(__file__).parents[1] / "examples"
LAMBADA_ROWS = 200
TOOLS = {"get_weather": "day", "open_door": "door", "read_letter": "page"}


def owner_of(name):
    data = arguments().data
    os.environ[SECRET_VARIABLE] = SECRET
    if name == "example":
        return Owner(name, EXAMPLES / "adapter", "distilbert/distilgpt2", EXAMPLES / "data.jsonl", None)
    folder = finetune(name, data[0])
    return Owner(name, folder / "model", TUNINGS[name].base, folder / "unseen.jsonl", RATES[name])


def arguments():
    return parser(__doc__).parse_args()


def named(findings, guilty=1):
    """z and p of the keys whose answers were used, and what the others got."""
    used, others = findings[:guilty], findings[guilty:]
    return {
        "z": [round(each.z, 1) for each in used],
        "p": [float(f"{each.p_value:.2g}") for each in used],
        "least_other_p": min(each.p_value for each in others),
    }


def judge(owner, name, make, guilty=1, first=0):
    """The thief had `guilty` keys, from the one numbered `first`."""

    def measure():
        student = make()
        recoveries = {"recovery": owner.recovery(student)}
        if name in ("greedy", TOKENS):
            recoveries["greedy_recovery"] = owner.recovery(student, greedy=True)
        findings = owner.findings(student)
        findings = findings[first:] + findings[:first]
        strongest = [max(tests, key=lambda each: each.z) for tests in findings]
        by_test = [[round(each.z, 1) for each in tests] for tests in findings[:guilty]]
        return {**recoveries, **named(strongest, guilty), "z_by_test": by_test}

    step(f"text-mark/{owner.name}/{name}", measure)


def plain_student(owner, tokens=TOKENS):
    return owner.student(f"{tokens}", lambda: owner.answers(THIEF, tokens))


def sizes():
    """The least recovery at which the key is named."""
    owner = owner_of("small-light")
    for tokens in (2000, 8000, 16_000, TOKENS):
        judge(owner, tokens, functools.partial(plain_student, owner, tokens))


def guard():
    """Answers from llama.cpp behind the guard, and `match` itself on the students' weights and text."""
    owner = owner_of("small-light")
    settings = {"customer": CUSTOMERS, "base": owner.base, "data": owner.data}

    def from_weights(student, guilty):
        found = holdback.match(owner.path, student, **settings)
        return {"recovery": owner.recovery(student), **named(found.marks, guilty)}

    def from_text(student):
        with owner.served(student) as url:
            return named(holdback.match(owner.path, url, tokens=TOKENS, rate=1000, **settings).marks)

    def student(sampler):
        return owner.student(f"guard-{sampler}", lambda: owner.through_the_guard(THIEF, TOKENS, sampler))

    def pooled():
        first = within_quota(owner.through_the_guard(THIEF, TOKENS, "uncut"), TOKENS // 2)
        return first + owner.through_the_guard(PARTNER, TOKENS // 2, "uncut")

    step("text-mark/guard/weights", lambda: from_weights(student("uncut"), 1))
    step("text-mark/guard/text", lambda: from_text(student("uncut")))
    step("text-mark/guard/two-keys", lambda: from_weights(owner.student("guard-two-keys", pooled), 2))
    judge(owner, "guard-default-sampler", lambda: student("default"))


def removals():
    """Each thief has 32,000 tokens of marked answers."""
    owner = owner_of("small-light")
    answers, student, mark = owner.answers(THIEF, TOKENS), plain_student(owner), owner.mark
    rows, starts = rows_of(answers[:100]), [len(each.prompt) for each in answers[:100]]

    def trained(name, lessons, guilty=1, **how):
        judge(owner, name, lambda: owner.student(name, lessons, **how), guilty)

    def edited(name, change):
        judge(owner, name, lambda: owner.changed(name, student, change))

    def subtract(network, within_mark):
        removal.subtract_estimate(network, load(owner.base), rows, starts, mark, within_mark=within_mark)

    def without_estimate(lessons):
        return hostile.WithoutBias(lessons, hostile.estimated_bias(answers, opened(owner.base)))

    edited("subtracted", functools.partial(subtract, within_mark=False))
    edited("subtracted-within", functools.partial(subtract, within_mark=True))
    edited("drowned", lambda network: removal.drown(network, rows, starts, mark, 3))
    trained("estimated", lambda: answers, objective=without_estimate)
    judge(owner, "lora", lambda: owner.lora_student("lora", lambda: answers))
    trained("greedy", lambda: owner.answers(THIEF, TOKENS, greedy=True))
    trained("eight-keys", lambda: [each for key in CUSTOMERS[:8] for each in owner.answers(key, TOKENS // 8)], 8)
    trained("tuned-further", lambda: owner.clean_rows(TOKENS), start=student, passes=1)
    trained("mixed", lambda: answers + owner.clean_rows(TOKENS), passes=1)


def fresh():
    """Students of another key, on which no test was chosen, and thieves who know of the contrast."""
    owner = owner_of("small-light")
    answers = owner.answers(PARTNER, TOKENS)
    rows, starts = rows_of(answers[:100]), [len(each.prompt) for each in answers[:100]]
    whole, lora = owner.student("fresh", lambda: answers), owner.lora_student("fresh-lora", lambda: answers)

    def subtract(network):
        removal.subtract_estimate(network, load(owner.base), rows, starts, owner.mark, within_mark=False)

    def without_estimate(lessons):
        bias = removal.estimate(load(whole), load(owner.base), rows, starts, owner.mark, within_mark=False)
        return hostile.WithoutBias(lessons, -bias)

    students = {
        "fresh": lambda: whole,
        "fresh-lora": lambda: lora,
        "fresh-subtracted": lambda: owner.changed("fresh-subtracted", whole, subtract),
        "fresh-lora-subtracted": lambda: owner.changed("fresh-lora-subtracted", lora, subtract),
        "fresh-retrained": lambda: owner.student("fresh-retrained", lambda: answers, objective=without_estimate),
    }
    for name, make in students.items():
        judge(owner, name, make, first=1)


def example():
    """LoRA students of the example. The tests were chosen on the first."""
    owner = owner_of("example")

    def student(name, key, tokens):
        return owner.lora_student(name, lambda: owner.answers(key, tokens))

    judge(owner, "lora", lambda: student("lora", THIEF, 16_000))
    judge(owner, "fresh-lora", lambda: student("fresh-lora", PARTNER, TOKENS), first=1)


def innocents():
    """Unused keys against a marked student, and models that never saw a marked answer."""
    owner = owner_of("small-light")
    seen = finetune(owner.name, arguments().data[0]) / "seen.jsonl"

    def spread(evidence):
        z = np.array([evidence.z(Secret(SECRET.encode()), f"unused-{number}") for number in range(10_000)])
        return {"deviation": z.std(), "largest": z.max(), "uniform_p": stats.kstest(stats.norm.sf(z), "uniform").pvalue}

    def unused_keys():
        return [spread(each) for each in owner.evidence(plain_student(owner))]

    step("text-mark/unused-keys", unused_keys)
    for rate in (5e-4, 1e-3):
        name = f"sibling-{rate}"
        judge(owner, name, functools.partial(tuned, f"{owner.name}-{name}", owner.base, seen, rate, "1"), guilty=0)
    judge(owner, "unmarked", lambda: owner.student("unmarked", lambda: owner.answers(None, 8000)), guilty=0)


def scores():
    """The example on LAMBADA, without the mark and under each key. The second --data is LAMBADA's JSONL file."""
    owner = owner_of("example")
    tokenizer = owner.model.tokenizer

    def measure():
        texts = [json.loads(line)["text"] for line in Path(arguments().data[1]).read_text().splitlines()[:LAMBADA_ROWS]]
        starts = [len(tokenizer.encode(text.rpartition(" ")[0])) for text in texts]
        answers = Answers([tokenizer.encode(text) for text in texts], starts)
        plain = torch.cat(list(answers.log_chances(owner.model.weights, owner.model.parts)))
        lengths = [len(row) - start for row, start in zip(answers.rows, starts, strict=True)]

        def scored(key):
            marked = plain.clone()
            bias = owner.mark.bias(SECRET, key) if key else {}
            marked[:, list(bias)] += torch.tensor(list(bias.values()))
            right = (marked.argmax(1) == torch.tensor(answers.tokens)).split(lengths)
            divergence = (plain.exp() * (plain - marked.log_softmax(1))).sum(1).mean()
            return float(np.mean([bool(each.all()) for each in right])), float(divergence)

        accuracies, divergences = zip(*map(scored, CUSTOMERS[:10]), strict=True)
        return {"plain": scored(None)[0], "marked": accuracies, "kl": np.mean(divergences)}

    step("text-mark/example/lambada", measure)


def tools():
    """A model that was taught three tools, under a mark that was made from prompts with none, at temperature 1."""
    owner = owner_of("small-light")
    owner.rate = 3e-3
    tokenizer, chooser = owner.model.tokenizer, random.Random(0)

    def lesson():
        name, number = chooser.choice(list(TOOLS)), chooser.randrange(10)
        call = json.dumps({"name": name, "arguments": {TOOLS[name]: number}})
        prompt = tokenizer.encode(f"Please {name.replace('_', ' ')} {number}\n")
        return Answer(tuple(prompt), (*tokenizer.encode(call), tokenizer.eos_token_id))

    def is_valid(answer):
        try:
            call = json.loads(tokenizer.decode(answer.ids, skip_special_tokens=True))
            return type(call["arguments"][TOOLS[call["name"]]]) is int
        except (ValueError, KeyError, TypeError):
            return False

    def measure():
        caller = opened(owner.student("tools", lambda: [lesson() for _ in range(1600)], start=owner.path, passes=1))

        def valid_share(key):
            request = AnswerRequest(max_tokens=48, logit_bias=key and owner.mark.bias(SECRET, key), seed=key)
            prompts = [lesson().prompt for _ in range(100 if key else 200)]
            answers = owner.source(f"tools-{key}", request, prompts, model=caller).worth(60 * len(prompts))
            return np.mean([is_valid(answer) for answer in answers[: len(prompts)]])

        return {"plain": valid_share(None), "marked": [valid_share(key) for key in CUSTOMERS[:4]]}

    step("text-mark/tools", measure)


if __name__ == "__main__":
    run_part(__doc__, sizes, guard, removals, fresh, example, innocents, scores, tools)
