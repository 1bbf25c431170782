"""The suspects of the tracing benchmarks: relatives of a fine-tune, honest and not. Each is made once."""

import shutil

from transformers import AutoTokenizer

from benchmarks.common import PYTHIA_14M
from benchmarks.finetunes import CACHE, CPU, ROW_TOKENS, finetune
from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.data import load_corpus
from holdback.model.opening import open_model
from holdback.training.objectives import NextTokenLoss
from holdback.training.schedule import Schedule, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import Trainer
from tests.support.gguf_files import quantise, write_gguf
from tests.support.suspects import load

FOLDER = CACHE / "trace"
# name: the owner's rows or others, the learning rate, and the seed of the order. The owner's are seen, 5e-5 and "0".
SIBLINGS = {
    "other-rows": ("unseen", 5e-5, "1"),
    "same-rows": ("seen", 5e-5, "1"),
    "same-rows-twice-the-rate": ("seen", 1e-4, "2"),
    "same-rows-2.7-times-the-rate": ("seen", 1.35e-4, "4"),
    "same-order-1.3-times-the-rate": ("seen", 6.5e-5, "0"),
}


def made(name, source, change):
    """The folder of `source` after `change`, which works in place on the loaded model."""
    if not (folder := FOLDER / name).exists():
        shutil.rmtree(partial := FOLDER / f"{name}-partial", ignore_errors=True)
        change(network := load(source))
        network.save_pretrained(partial)
        AutoTokenizer.from_pretrained(source).save_pretrained(partial)
        partial.rename(folder)
    return folder


def quantised(name, source, kind="Q4_K_M"):
    if not (path := FOLDER / f"{name}-{kind}.gguf").exists():
        quantise(
            whole := write_gguf(load(source), AutoTokenizer.from_pretrained(source), FOLDER / f"{name}.gguf"), kind
        )
        whole.unlink()
    return path


def read_rows(model, data, rows, **limits):
    corpus = load_corpus([data], model.tokenizer, rows=rows, **{"max_tokens": ROW_TOKENS, "seed": 0, **limits})
    return [example.ids for example in corpus.examples]


def train(model, network, objective, rate, order, layers=None):
    """The first `layers` layers, or whatever requires a gradient."""
    if layers:
        model.architecture.layers(network.requires_grad_(False))[:layers].requires_grad_(True)
    steps = steps_by_tokens(objective.rows, range(len(objective.rows)), 512, order)
    trainee = Trainee(model.architecture, network, Hardware(ProcessGroup(CPU)))
    Trainer(trainee, objective, steps, Schedule(rate)).run_to(len(steps))


def tuned(name, source, data, rate, order, layers=None, rows=400):
    def change(network):
        model = open_model(str(source), LoadOptions(device="cpu"))
        drawn = read_rows(model, data, rows)
        train(model, network, NextTokenLoss(drawn, [0] * len(drawn)), rate, order, layers)

    return made(name, source, change)


def siblings(data):
    owner = finetune("pythia-14m-full", data)
    return {
        name: tuned(f"sibling-{name}", PYTHIA_14M, owner / f"{rows}.jsonl", rate, order)
        for name, (rows, rate, order) in SIBLINGS.items()
    }
