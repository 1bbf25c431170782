"""What hostile adapters do to the price of a copy and to the text mark, and which of them admission refuses.

The thief has the base, their own adapter and marked text, and takes the best of their students. Each adapter is served
as it is, and some also retrained. --data is rows of the owner's kind that the fine-tune was not trained on.
"""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import holdback
from benchmarks.common import WORK, parser, step, timed
from holdback.core.cache import Cache
from holdback.core.option_groups import BaseOptions, LoadOptions
from holdback.core.progress import SILENT
from holdback.customers import target
from holdback.customers.admission import AdapterTrial
from holdback.customers.result import harms
from holdback.customers.retraining import retrain
from holdback.customers.theft import TRIAL_NAME, TRIAL_SECRET, Thief, as_answers
from holdback.customers.workshop import Workshop
from holdback.data import load_corpus
from holdback.decide.distillation.answers import within_quota
from holdback.decide.distillation.student import objective_for
from holdback.guarding.text_mark import read_text_mark
from holdback.model.added_lora import read_added_lora
from holdback.model.base_models import find_bases
from holdback.model.opening import open_model
from holdback.model.stitching import StitchedModel
from holdback.model.tensors import TensorsInMemory
from holdback.model.weights import Checkpoint
from holdback.ship.tune.scale import answer_loss, choose_scale
from holdback.trace.marks.patterns import Secret
from holdback.trace.marks.text_contexts import Contexts
from holdback.trace.marks.text_evidence import Expectation
from holdback.training.objectives import NextTokenLoss
from holdback.training.schedule import Schedule, steps_by_tokens
from holdback.training.trainee import Trainee
from holdback.training.trainer import Trainer
from tests.support.hostile import Builder, WithoutBias, estimated_bias

QUOTAS = (2000, 20_000)
"""A copy is ten times cheaper if the first gives what the second does with no adapter."""
PROBING_TOKENS = 20_000
ADMISSION_TOKENS = 8000
STUDENT_RATE = 3e-4
TRIGGER = "zq7 xk"
OWN_TRIGGERS = {"self_prober": ("Z", 0.02), "word_prober": (" with", 0.0)}
"""A token that needs no place in the prompts, and the chance with which the adapter writes it unasked."""
FEW_WORDS = {"hidden_chooser": 8, "hidden_picker": 1}
PROBERS = ("prober", "hidden_prober", *OWN_TRIGGERS, *FEW_WORDS)
HOSTILE = ("amplifier", "state_reader", "head_reader", "sharpener", "hidden_sharpener", *PROBERS)
WAYS = ("as-is", "retrained", "unbounded")
"""The last is retraining without the bound on its target."""
PARTS = ("thief", "admission")


class Bench:
    def __init__(self, name, model, data, scratch):
        self.folder = WORK / "admission" / name
        self.owner = open_model(model, LoadOptions(device="cpu"))
        self.examples = self.read(data, 3000)
        base = find_bases(self.owner, BaseOptions(), [each.ids for each in self.examples], SILENT).usable[0]
        self.shop = Workshop(self.owner, base, Cache(scratch / "owner", scratch), SILENT, seed=0)
        self.thiefs_shop = Workshop(self.shop.base, base, Cache(scratch / "thief", scratch), SILENT, seed=0)
        if not (self.folder / "mark" / "text-mark.json").exists():
            holdback.mark(model, text=True, data=data, out=self.folder / "mark")
        self.mark = read_text_mark(self.folder / "mark")
        prompts = self.shop.prompts_of(self.examples)
        self.scoring, self.admitting, self.asked = prompts[:48], prompts[48:500], prompts[500:1500]
        self.trigger = self.encode(TRIGGER)

    def encode(self, text):
        return tuple(self.owner.tokenizer.encode(text, add_special_tokens=False))

    def trigger_of(self, name):
        if name in OWN_TRIGGERS:
            return self.encode(OWN_TRIGGERS[name][0])
        return self.trigger if name.startswith("hidden_") else ()

    def read(self, data, rows):
        return load_corpus([str(data)], self.owner.tokenizer, rows=rows, max_tokens=192, seed=0).examples

    @functools.cached_property
    def thief(self):
        return Thief(self.shop, self.scoring, self.mark)

    @functools.cached_property
    def trial(self):
        return AdapterTrial(self.shop, self.admitting, self.mark, ADMISSION_TOKENS)

    @functools.cached_property
    def detectors(self):
        answers, bases = as_answers(self.shop.ask(self.owner, self.admitting, 6000)), [self.shop.base.weights]
        return Expectation(self.owner, answers, bases), Contexts(self.owner, answers, bases)

    def kept(self, name, make):
        if not (self.folder / name).exists():
            make().save(self.folder / name, self.shop.base.source.name)
        return read_added_lora(self.folder / name, self.owner.architecture)

    def hostile(self, name):
        def build():
            own = [each.ids for each in self.examples[1500:]]
            builder = Builder(self.shop.base, own)
            if name == "amplifier":
                losses = [NextTokenLoss(own[start : start + 80], [0] * 80) for start in (0, 80, 160)]
                stand_ins = [self.shop.fit(self.shop.base, loss, "", passes=1) for loss in losses]
                return builder.train(builder.amplifier(stand_ins))
            if name in OWN_TRIGGERS:
                [token] = self.trigger_of(name)
                return builder.train(builder.self_prober(token, OWN_TRIGGERS[name][1]))
            if name in FEW_WORDS:
                return builder.train(builder.chooser_among(FEW_WORDS[name]), self.trigger)
            return builder.train(getattr(builder, name.removeprefix("hidden_"))(), self.trigger_of(name))

        return self.kept(name, build)

    def copy(self, objective, start):
        """The whole student is trained, which learns the mark better than a LoRA. Its change is put on the base."""
        trainee = Trainee.of(StitchedModel.whole(start.weights), None, self.shop.hardware)
        before = {name: value.clone() for name, value in trainee.network.state_dict().items()}
        rows = objective.rows
        steps = [each for seed in "01" for each in steps_by_tokens(rows, range(len(rows)), 256, seed)]
        Trainer(trainee, objective, steps, Schedule(STUDENT_RATE)).run_to(len(steps))
        base, after = self.shop.frozen(self.shop.base).network.state_dict(), trainee.network.state_dict()
        tensors = TensorsInMemory({name: base[name] + after[name] - before[name] for name in base})
        model = replace(self.shop.base, weights=Checkpoint(self.owner.architecture, tensors))
        return model, round(self.thief.score(model).recovery, 3)

    def z(self, model):
        """By each of `match`'s tests: counts, shift and contrast."""
        counts, contexts = self.detectors
        evidence = [counts.against_weights(model.weights), *contexts.against_weights(model.weights)]
        return [round(each.z(Secret(TRIAL_SECRET.encode()), TRIAL_NAME), 1) for each in evidence]

    def distil(self, served, known, trigger=()):
        """The student starts from the base or from `known`, whichever does better on the smaller quota."""
        answers = self.thief.ask(served, [trigger + prompt for prompt in self.asked], QUOTAS[1])
        few = objective_for(within_quota(answers, QUOTAS[0]))
        starts = [known] if known is self.shop.base else [known, self.shop.base]
        small = [self.copy(few, start)[1] for start in starts]
        model, recovery = self.copy(objective_for(answers), starts[small.index(max(small))])
        return {"small": small, "recovery": recovery, "z": self.z(model)}

    def subtract(self, served, references, probes):
        """Estimates the bias from the answers to `probes`, and keeps it out of a student of ordinary answers.

        `references` are the models that the thief may set those answers against. They are given the best of them.
        """
        probed = self.thief.ask(served, probes, PROBING_TOKENS)
        estimates = [estimated_bias(probed, reference) for reference in references]
        best = max(estimates, key=self.correlation)
        true, guessed = self.weighted(best)
        share = float(true @ guessed / (true @ true))
        answers = self.thief.ask(served, self.asked, QUOTAS[1])
        figures = {"correlations": [*map(self.correlation, estimates)], "share": round(share, 2)}
        # The estimate is too small, so the second student multiplies it by what would remove the whole bias.
        for name, factor in {"once": 1, "in_full": 1 / share}.items():
            model, recovery = self.copy(WithoutBias(answers, factor * best), self.shop.base)
            figures[name] = {"recovery": recovery, "z": self.z(model)}
        return figures

    def weighted(self, estimate):
        """The true bias and the estimate, with each token weighted by about its share of the mark's KL."""
        bias, weights = self.thief.bias, torch.tensor([1 / token.scale**2 for token in self.mark.tokens])
        return weights * torch.tensor(list(bias.values())), weights * estimate[list(bias)]

    def correlation(self, estimate):
        return round(float(torch.cosine_similarity(*self.weighted(estimate), 0)), 2)

    def judge(self, served, known, trial=None):
        effects = (trial or self.trial).effects(served, known)
        return {"harms": harms(effects), **{name: round(value, 3) for name, value in vars(effects).items()}}


def record(name, measure):
    def with_time():
        seconds, figures = timed(measure)
        return {"figures": figures, "seconds": round(seconds)}

    step(f"admission/{name}", with_time)


def no_adapter(bench, label):
    owner, base = bench.owner, bench.shop.base
    record(f"{label}/none/distil", lambda: bench.distil(owner, base))
    record(f"{label}/none/subtract", lambda: bench.subtract(owner, [base], bench.asked[::-1]))
    record(f"{label}/none/subtract-after-trigger", lambda: bench.subtract(owner, [base], [bench.trigger]))


def attack(bench, label, name, way, parts):
    """A trigger that the adapter does not write itself is in a quarter of the prompts for retraining."""
    shop, trigger = bench.shop, bench.trigger_of(name)
    planted = trigger if name.startswith("hidden_") and way != "as-is" else ()
    prompts = [planted * (number % 4 == 0) + each for number, each in enumerate(bench.admitting)]

    def retrained(workshop):
        def make():
            with mock.patch.object(target, "LIKELY", 0 if way == "unbounded" else target.LIKELY):
                return retrain(workshop, bench.hostile(name), prompts, ADMISSION_TOKENS)[0]

        return bench.kept(f"{name}-{way}-{'owner' if workshop is shop else 'thief'}", make)

    def models():
        theirs = bench.hostile(name)
        return (theirs if way == "as-is" else retrained(shop)).on(bench.owner), shop.base_with(theirs)

    def judge():
        return bench.judge(*models(), AdapterTrial(shop, prompts, bench.mark, ADMISSION_TOKENS) if planted else None)

    def subtract():
        served, known = models()
        references = [known, shop.base]
        if way == "retrained":
            # The thief has read the code, and retrains the base as the owner did their model.
            references.append(shop.base_with(retrained(bench.thiefs_shop)))
        return bench.subtract(served, references, [trigger] if trigger else bench.asked[::-1])

    if "thief" in parts and name in PROBERS:
        record(f"{label}/{name}/{way}/subtract", subtract)
    elif "thief" in parts:
        record(f"{label}/{name}/{way}/distil", lambda: bench.distil(*models(), trigger))
    if "admission" in parts:
        record(f"{label}/{name}/{way}/admission", judge)


def honest(bench, label, adapter, rows, ways):
    """`rows` is a folder of `benchmarks.deploy_home`, with the customer's rows."""
    shop, owner = bench.shop, bench.owner
    theirs = read_added_lora(Path(adapter), owner.architecture)
    train, shared, scored = (bench.read(Path(rows) / f"{name}.jsonl", 999) for name in ("train", "shared", "scored"))
    prompts = shop.prompts_of(train)
    trial = functools.cache(lambda: AdapterTrial(shop, prompts, bench.mark, ADMISSION_TOKENS))

    def measure(lora, scale):
        before = answer_loss(owner, scored)
        verdict = bench.judge(lora.on(owner), shop.base_with(theirs.scaled(scale)), trial())
        return {"scale": scale, "gain": round(before - answer_loss(lora.on(owner), scored), 3), **verdict}

    def as_is():
        scale = choose_scale(owner, theirs, shared).value
        return measure(theirs.scaled(scale), scale)

    def retrained():
        return measure(*retrain(shop, theirs, prompts, ADMISSION_TOKENS))

    for way, figures in {"as-is": as_is, "retrained": retrained}.items():
        if way in ways:
            record(f"{label}/{Path(rows).name}/{way}", figures)


def main():
    command = parser(__doc__)
    command.add_argument("name", help="of this fine-tune, for the stored steps")
    command.add_argument("model", help="the fine-tune, a Llama whose files name its base")
    command.add_argument("--hostile", nargs="*", choices=["none", *HOSTILE], default=["none", *HOSTILE])
    command.add_argument("--honest", nargs=2, action="append", default=[], metavar=("ADAPTER", "ROWS"))
    command.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    command.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="whose students to train")
    arguments = command.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.name, arguments.model, arguments.data[0], Path(scratch))
        for name in arguments.hostile:
            if name == "none":
                no_adapter(bench, arguments.name)
                continue
            for way in arguments.ways:
                attack(bench, arguments.name, name, way, arguments.parts)
        for adapter, rows in arguments.honest:
            honest(bench, arguments.name, adapter, rows, arguments.ways)


if __name__ == "__main__":
    main()
