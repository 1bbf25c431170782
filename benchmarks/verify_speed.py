"""The trainer beside transformers.Trainer, and the boundary copier beside the paper's for the time that each takes."""

import argparse
import json
import tempfile
from unittest import mock

import torch
import transformers

from benchmarks.common import PYTHIA_70M, SMOLLM2, parser, run_measured, step, timed
from holdback.attacks.interface import Given, PublicWeights
from holdback.evaluation.oracle import Oracle
from holdback.evaluation.setting_up import open_study
from holdback.inputs import open_victim, read_corpus
from holdback.model.assembly import assemble
from holdback.model.batches import Batch
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit
from holdback.run.process_group import ProcessGroup
from holdback.run.progress import SILENT
from holdback.settings.verify import VerifySettings
from holdback.training.objectives import NextToken
from holdback.training.schedule import Schedule
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import Trainer

CPU = torch.device("cpu")
ROWS, BATCH_ROWS, RATE = 64, 8, 1e-4


def with_holdback(stitched, objective):
    trainee = Trainee.of(stitched, None, Hardware(ProcessGroup(CPU), micro_batch_tokens=512))
    steps = [range(start, start + BATCH_ROWS) for start in range(0, ROWS, BATCH_ROWS)]
    return lambda: Trainer(trainee, objective, steps, Schedule(RATE, shape="cosine")).run_to(
        len(steps)
    ), trainee.network


def with_transformers(stitched, objective):
    def collate(chosen):
        batch = Batch.of(objective.rows, chosen, CPU)
        starts = torch.tensor([[objective.answer_starts[row]] for row in chosen])
        labels = batch.ids.masked_fill(~batch.real | (torch.arange(batch.ids.shape[1]) < starts), -100)
        return {"input_ids": batch.ids, "attention_mask": batch.real.long(), "labels": labels}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=BATCH_ROWS,
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="cosine",
        adam_beta2=0.95,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = InOrder(assemble(stitched), arguments, collate, list(range(ROWS)))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer.train, trainer.model


def train_once(side, data):
    """`finetune` on text: the same first layer, rows, steps and optimiser on both sides, in float32."""
    settings = VerifySettings(model=PYTHIA_70M, private="0", data=tuple(data), device="cpu")
    victim = open_victim(settings, SILENT)
    examples = read_corpus(settings, victim, rows=ROWS).examples
    victim.parts.clear()
    objective = NextToken([e.ids for e in examples], [e.answer_start for e in examples])
    train, network = SIDES[side](
        StitchedModel.whole(victim.weights).replacing([0], RandomInit(victim.architecture, 0)), objective
    )
    seconds, _ = timed(train)
    with torch.no_grad():
        ids = torch.tensor([examples[0].ids])
        return {"seconds": seconds, "loss_after": float(network.eval()(ids, labels=ids).loss)}


def against_transformers(data):
    figures, flags = {}, [word for source in data for word in ("--data", source)]
    for side in SIDES:
        _, peak, printed = run_measured("benchmarks.verify_speed", "--side", side, *flags)
        figures[side] = {**printed, "peak_gib": peak}
    ours, theirs = figures.values()
    ratios = {"speed_up": theirs["seconds"] / ours["seconds"], "memory_ratio": ours["peak_gib"] / theirs["peak_gib"]}
    return figures | ratios


def copy(name, budget, rate, data):
    """The seconds spent querying the victim and training, and the divergence reached. Scoring is not counted."""
    spent = []

    def counted(method):
        return lambda *args: spent.append(timed(lambda: method(*args))[0])

    settings = VerifySettings(
        model=SMOLLM2,
        private="0",
        copiers=(name,),
        no_relative=True,
        budget=budget,
        learning_rate=rate,
        scoring_rows=6,
        data=tuple(data),
        device="cpu",
    )
    with (
        open_study("verify", settings, None, SILENT, lambda victim: [PublicWeights(victim.weights, (0,))]) as opened,
        mock.patch.object(Trainer, "run_to", counted(Trainer.run_to)),
        mock.patch.object(Oracle, "prepare", counted(Oracle.prepare)),
    ):
        workshop, (copier,) = opened.study.workshop, opened.study.copiers
        given = Given(opened.sets[0], workshop.oracle.answers, workshop.oracle.boundary((0,)), None)
        (replica,) = workshop.replicas(name, name, lambda seed: copier.approach(given, seed))
    divergence = replica.curve[-1].divergence.sum() / workshop.examiner.tokens.sum()
    return {"query_tokens": budget, "seconds": sum(spent), "divergence": float(divergence)}


def boundary_against_finetune(data):
    boundary, finetune = copy("boundary", 12_000, 3e-3, data), copy("finetune", 12_000, 3e-4, data)
    return {"boundary": boundary, "finetune": finetune, "time_ratio": finetune["seconds"] / boundary["seconds"]}


SIDES = {"holdback": with_holdback, "transformers": with_transformers}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = options.parse_args()
    if arguments.side:
        print(json.dumps(train_once(arguments.side, arguments.data)))
    else:
        step("verify-trainer", lambda: against_transformers(arguments.data))
        step("verify-boundary-time", lambda: boundary_against_finetune(arguments.data))
