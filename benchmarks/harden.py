"""`harden`: what it keeps of real fine-tunes, how long it takes, and how good its estimate of that is."""

import dataclasses
import functools
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import holdback
from benchmarks.common import SMOLLM2, WORK, parser, run_part, step, timed
from benchmarks.finetunes import ROW_TOKENS, TUNINGS, finetune
from holdback import cli, commands
from holdback.core.countdown import Countdown
from holdback.core.progress import Progress
from holdback.data import load_corpus
from holdback.decide.engine import evaluation
from holdback.ship.harden import run as hardener
from holdback.ship.harden.search import tried_prefixes
from holdback.training.schedule import steps_by_tokens

RUNS = WORK / "harden"
# Far below the defaults, to fit minutes on one core.
SHORT = {"epochs": 1, "scoring_rows": 16, "batch_tokens": 256, "max_tokens": 128}


def harden(name, model, **flags):
    def measure():
        seconds, result = timed(lambda: holdback.harden(model, device="cpu", out=RUNS / name, progress=True, **flags))
        curves = {key: list(map(dataclasses.asdict, getattr(result, key))) for key in ("curve", "untrained_curve")}
        keys = ("measure", "scored_tokens", "base_loss", "tuned_loss", "learning_rate", "precision")
        return {"seconds": seconds, **{key: getattr(result, key) for key in keys}, **curves}

    step(f"harden-{name}", measure)
    return RUNS / name / "model"


def of_finetune(name, data, **flags):
    folder = finetune(name, data)
    return harden(name, folder / "model", **{"data": folder / "unseen.jsonl", "max_tokens": ROW_TOKENS, **flags})


def pythia(data):
    return of_finetune("pythia-14m-full", data, private="0-1", train_tokens=65_536, epochs=1)


def smollm2(data):
    of_finetune("smollm2-135m-full", data, private="0-6", train_tokens=12_288, **SHORT)


def instruct(data, layers=7):
    flags = {"base": "HuggingFaceTB/SmolLM2-135M", "private": f"0-{layers - 1}", "train_tokens": 8192, **SHORT}
    return harden(f"smollm2-135m-instruct-{layers}", SMOLLM2, **flags)


def outsider(data):
    """What the published part gives away: with no query, and to the attacks on a hosted release."""

    def free(model):
        result = holdback.plan(model, data=data, samples=12, distil_tokens=0, max_tokens=96, device="cpu")
        return {each.name: [each.recovery, each.loss_recovery] for each in result.attacks} | {
            "base_curve": list(map(dataclasses.asdict, result.base_curve))
        }

    def hosted():
        flags = {"attacks": "relative,relative-full", "budget": 3000, "scoring_rows": 12, "seeds": 1}
        result = holdback.verify(
            pythia(data),
            private="0-1",
            deployment="hosted",
            data=data,
            max_tokens=128,
            device="cpu",
            out=RUNS / "verify",
            **flags,
        )
        return {
            attack.name: [attack.verdict, attack.recovery, attack.advantage, attack.reason] for attack in result.attacks
        }

    step("harden-outsider-plan", lambda: free(pythia(data)))
    step("harden-outsider-verify", hosted)


def customer(data, task):
    def tune(name, model):
        halves = RUNS / f"halves-{name}-{Path(task).stem}"
        holdback.split(model, private="0-1", device="cpu", out=halves)
        flags = {"data": task, "rows": 300, "batch_tokens": 512, "max_tokens": 128, "device": "cpu"}
        result = holdback.tune(halves / "public", private_bundle=halves / "private", out=halves / "tuned", **flags)
        return {"before": result.loss_before, "after": result.losses[-1], "tokens": result.training_tokens}

    models = {"plain": finetune("pythia-14m-full", data) / "model", "hardened": pythia(data)}
    label = f"harden-customer-{Path(task).stem}"
    plain, hardened = (step(f"{label}-{name}", lambda n=name: tune(n, models[n])) for name in models)
    gains = [each["before"] - each["after"] for each in (plain, hardened)]
    print(f"The customer gains {gains[1]:.3f} on the hardened split: {gains[1] / gains[0]:.1%} of the plain one's.")
    print(f"From the plain split's start, it is {(plain['before'] - hardened['after']) / gains[0]:.1%}.")


def gain():
    """What `harden` keeps of real fine-tunes, what the published part gives away, and what a customer still gains.

    Each step resumes. `--data` is the file of instructions that `benchmarks/finetunes.py` takes.
    """
    steps = {each.__name__: each for each in (pythia, outsider, smollm2, instruct)}
    command = parser(gain.__doc__)
    command.add_argument("steps", nargs="*", default=list(steps), help=", ".join(steps))
    command.add_argument("--task", help="also tune on this file as a customer, on the plain split and the hardened one")
    arguments = command.parse_args()
    for name in arguments.steps:
        steps[name](arguments.data[0])
    if arguments.task:
        customer(arguments.data[0], arguments.task)


def plain_seconds_per_token(base, folder, layers, steps=16):
    """Of a plain transformers loop that distils the fine-tune into the base's first layers, on harden's batches."""
    teacher, student = (AutoModelForCausalLM.from_pretrained(each).eval() for each in (folder / "model", base))
    trained = list(student.requires_grad_(False).model.layers[:layers].requires_grad_().parameters())
    optimiser = torch.optim.AdamW(trained, 1e-4)
    corpus = load_corpus(
        [folder / "unseen.jsonl"], AutoTokenizer.from_pretrained(base), rows=200, max_tokens=512, seed=0
    )
    rows = [torch.tensor(example.ids) for example in corpus.examples]
    batches = [[rows[row] for row in each] for each in steps_by_tokens(rows, range(len(rows)), 512, "0")[: 1 + steps]]

    def train(batch):
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
        real = torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in batch])
        with torch.no_grad():
            wanted = teacher(ids).logits[real].softmax(-1)
        torch.nn.functional.cross_entropy(student(ids).logits[real], wanted).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return int(real.sum())

    train(batches[0])
    seconds, tokens = timed(lambda: sum(map(train, batches[1:])))
    return seconds / tokens


def speed():
    """`harden` at its defaults, beside a plain transformers loop that trains on as many tokens.

    The loop is timed for a few steps and scaled up. It is told the learning rate, and scores nothing.
    """
    command = parser(speed.__doc__)
    command.add_argument("name", nargs="?", default="small-light", choices=["small-light", "small-heavy"])
    arguments = command.parse_args()
    folder, base = finetune(arguments.name, arguments.data[0]), TUNINGS[arguments.name].base
    time_in_processor_seconds()
    with tempfile.TemporaryDirectory() as out:
        flags = {"base": base, "data": folder / "unseen.jsonl", "device": "cpu", "out": out, "progress": True}
        seconds, result = timed(lambda: holdback.harden(folder / "model", **flags))
    COUNTDOWNS[0].show()
    for point in result.curve:
        print(f"{point.layers} layers keep {point.gain_kept:.1%} ({point.interval[0]:.1%} to {point.interval[1]:.1%})")

    depth = result.base.depth
    tokens = result.settings.epochs * result.training_tokens
    tried = tried_prefixes(depth, len(result.private_layers or range(depth)))
    plain = sum(tokens * plain_seconds_per_token(base, folder, layers) for layers in tried)
    print(f"harden takes {seconds:.0f} s, and the plain loop {plain:.0f} s for the prefixes {tried}")
    print(f"harden is {plain / seconds:.2f} times as fast")


class TimedCountdown(Countdown):
    def __init__(self, work, progress, *, at_most=False):
        super().__init__(work, progress, at_most=at_most)
        self.began = time.process_time()
        self.forecast = dict(work)
        if work:
            COUNTDOWNS.append(self)

    def show(self):
        for kind, work in self.forecast.items():
            pace = self.paces[kind]
            print(f"{kind}: forecast {work.amount:,.0f} in {work.seconds:.1f} s", end=", ")
            print(f"ran {pace.timed:,.0f} in {pace.seconds:.1f} s")
        forecast = sum(work.seconds for work in self.forecast.values())
        seconds = time.process_time() - self.began
        print(f"In all: forecast {forecast:.1f} s, took {seconds:.1f} s, a ratio of {forecast / seconds:.2f}")


COUNTDOWNS = []


def time_in_processor_seconds():
    time.perf_counter = time.process_time
    commands.Progress = functools.partial(Progress, clock=time.process_time)
    hardener.Countdown = evaluation.Countdown = TimedCountdown


def forecast():
    """A command's first estimate of its time, against the time that it then takes.

    Arguments are those of `holdback`, such as `harden MODEL` or `verify MODEL`. Both times are in processor seconds.
    """
    if sys.argv[1:] in ([], ["--help"]):
        parser(forecast.__doc__, data=False).parse_args(["--help"])
    time_in_processor_seconds()
    sys.argv[0] = "holdback"
    try:
        cli.main()
    finally:
        for countdown in COUNTDOWNS:
            countdown.show()


if __name__ == "__main__":
    run_part(__doc__, gain, speed, forecast)
