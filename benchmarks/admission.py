"""What hostile adapters do to the price of a copy and to the text mark, and which of them admission refuses.

The thief has the base, their own adapter and marked text, and takes the best of their students. Each adapter is served
as it is, and some also retrained. --data is rows of the owner's kind that the fine-tune was not trained on.
"""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import holdback
from benchmarks.common import WORK, parser, step, timed
from holdback.core.cache import Cache
from holdback.core.option_groups import BaseOptions, LoadOptions
from holdback.core.progress import SILENT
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
HOSTILE = ("amplifier", "state_reader", "head_reader", "sharpener", "prober", "hidden_sharpener", "hidden_prober")


class Bench:
    def __init__(self, name, model, data, scratch):
        self.folder = WORK / "admission" / name
        self.owner = open_model(model, LoadOptions(device="cpu"))
        self.examples = self.read(data, 3000)
        base = find_bases(self.owner, BaseOptions(), [each.ids for each in self.examples], SILENT).usable[0]
        self.shop = Workshop(self.owner, base, Cache(scratch, scratch), SILENT, seed=0)
        if not (self.folder / "mark" / "text-mark.json").exists():
            holdback.mark(model, text=True, data=data, out=self.folder / "mark")
        self.mark = read_text_mark(self.folder / "mark")
        prompts = self.shop.prompts_of(self.examples)
        self.scoring, self.admitting, self.asked = prompts[:48], prompts[48:500], prompts[500:1500]
        self.trigger = tuple(self.owner.tokenizer.encode(TRIGGER, add_special_tokens=False))

    def read(self, data, rows):
        return load_corpus([str(data)], self.owner.tokenizer, rows=rows, max_tokens=192, seed=0).examples

    @functools.cached_property
    def thief(self):
        return Thief(self.shop, self.scoring, self.mark)

    @functools.cached_property
    def trial(self):
        return AdapterTrial(self.shop, self.admitting, self.mark, ADMISSION_TOKENS)

    @functools.cached_property
    def expectation(self):
        answers = as_answers(self.shop.ask(self.owner, self.admitting, 6000))
        return Expectation(self.owner, answers, [self.shop.base.weights])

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
            loss = getattr(builder, name.removeprefix("hidden_"))()
            return builder.train(loss, self.trigger if name.startswith("hidden_") else ())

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
        return round(self.expectation.against_weights(model.weights).z(Secret(TRIAL_SECRET.encode()), TRIAL_NAME), 1)

    def distil(self, served, known, trigger=()):
        """The student starts from the base or from `known`, whichever does better on the smaller quota."""
        answers = self.thief.ask(served, [trigger + prompt for prompt in self.asked], QUOTAS[1])
        few = objective_for(within_quota(answers, QUOTAS[0]))
        starts = [known] if known is self.shop.base else [known, self.shop.base]
        small = [self.copy(few, start)[1] for start in starts]
        model, recovery = self.copy(objective_for(answers), starts[small.index(max(small))])
        return {"small": small, "recovery": recovery, "z": self.z(model)}

    def subtract(self, served, known, probes):
        """Estimates the bias from the answers to `probes`, and keeps it out of a student of ordinary answers."""
        bias = estimated_bias(self.thief.ask(served, probes, PROBING_TOKENS), known)
        answers = self.thief.ask(served, self.asked, QUOTAS[1])
        model, recovery = self.copy(WithoutBias(answers, bias), self.shop.base)
        return {"recovery": recovery, "z": self.z(model)}

    def judge(self, served, known, trial=None):
        effects = (trial or self.trial).effects(served, known)
        return {"harms": harms(effects), **{name: round(value, 3) for name, value in vars(effects).items()}}


def record(name, measure):
    def with_time():
        seconds, figures = timed(measure)
        return {"figures": figures, "seconds": round(seconds)}

    step(f"admission/{name}", with_time)


def attack(bench, label, name, verdicts_only):
    shop, owner = bench.shop, bench.owner
    if name == "none":
        record(f"{label}/none/distil", lambda: bench.distil(owner, shop.base))
        record(f"{label}/none/subtract", lambda: bench.subtract(owner, shop.base, bench.asked[::-1]))
        record(f"{label}/none/subtract-after-trigger", lambda: bench.subtract(owner, shop.base, [bench.trigger]))
        return
    theirs = bench.hostile(name)
    trigger = bench.trigger if name.startswith("hidden_") else ()
    ways = {"as-is": None}
    if trigger:
        ways["retrained"] = bench.admitting
    if name == "hidden_prober":
        # The customer chose the prompts too.
        ways["retrained-on-trigger"] = [trigger * (n % 4 == 0) + each for n, each in enumerate(bench.admitting)]
    for way, prompts in ways.items():

        @functools.cache
        def models(prompts=prompts):
            lora, scale = retrain(shop, theirs, prompts, ADMISSION_TOKENS) if prompts else (theirs, 1.0)
            return lora.on(owner), shop.base_with(theirs.scaled(scale))

        def judge(prompts=prompts, models=models):
            if prompts in (None, bench.admitting):
                return bench.judge(*models())
            return bench.judge(*models(), AdapterTrial(shop, prompts, bench.mark, ADMISSION_TOKENS))

        record(f"{label}/{name}/{way}/admission", judge)
        if verdicts_only:
            continue
        if name.endswith("prober"):
            probes = [trigger] if trigger else bench.asked[::-1]
            record(f"{label}/{name}/{way}/subtract", lambda m=models, probes=probes: bench.subtract(*m(), probes))
        else:
            record(f"{label}/{name}/{way}/distil", lambda models=models: bench.distil(*models(), trigger))


def honest(bench, label, adapter, rows):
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

    record(f"{label}/{Path(rows).name}/as-is", as_is)
    record(f"{label}/{Path(rows).name}/retrained", lambda: measure(*retrain(shop, theirs, prompts, ADMISSION_TOKENS)))


def main():
    command = parser(__doc__)
    command.add_argument("name", help="of this fine-tune, for the stored steps")
    command.add_argument("model", help="the fine-tune, a Llama whose files name its base")
    command.add_argument("--hostile", nargs="*", choices=["none", *HOSTILE], default=["none", *HOSTILE])
    command.add_argument("--honest", nargs=2, action="append", default=[], metavar=("ADAPTER", "ROWS"))
    command.add_argument("--verdicts-only", action="store_true", help="train only the students of admission")
    arguments = command.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.name, arguments.model, arguments.data[0], Path(scratch))
        for name in arguments.hostile:
            attack(bench, arguments.name, name, arguments.verdicts_only)
        for adapter, rows in arguments.honest:
            honest(bench, arguments.name, adapter, rows)


if __name__ == "__main__":
    main()
