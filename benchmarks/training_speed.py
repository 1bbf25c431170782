"""A training step's processor time, beside the loss of the first release, on real weights and real text.

Each figure is the least of a few steps of 512 tokens, for the first two layers alone and for the whole model.
"""

import tempfile
import types
from pathlib import Path
from unittest import mock

import torch

from benchmarks.common import PYTHIA_14M, parser, release_source, timed
from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.data import load_corpus
from holdback.model.batches import Batch
from holdback.model.head import read_head
from holdback.model.opening import open_model
from holdback.model.states import capture_states
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit
from holdback.training import objectives
from holdback.training.head_loss import Teacher
from holdback.training.objectives import RowStates
from holdback.training.schedule import Schedule
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import Trainer

CPU = torch.device("cpu")


def released_loss():
    source = (release_source() / "holdback/training/head_loss.py").read_text()
    module = types.ModuleType("released")
    exec(source.replace("model.products", "model.matmul").replace("product", "matmul"), vars(module))

    def loss(head, states, targets, bfloat16):
        if isinstance(targets, Teacher):
            return module.head_loss(head, states, lambda part: targets.head.logits(targets.states[part]).softmax(-1))
        return module.head_loss(head, states, targets)

    return loss


def measure(stitched, trained, objective, bfloat16_head):
    """The seconds of a step, and the first gradient."""
    trainee = Trainee.of(stitched, trained, Hardware(ProcessGroup(CPU), bfloat16_head=bfloat16_head))
    rows = range(len(objective.rows))
    trainee.run(lambda: objective.loss(trainee, Batch.of(objective.rows, rows, CPU))).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in trainee.trained.values()]).double()
    trainer = Trainer(trainee, objective, [rows] * 3, Schedule(1e-6))
    return min(timed(lambda: trainer.run_to(trainer.done + 1))[0] for _ in range(3)), gradient


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--model", default=PYTHIA_14M)
    arguments = command.parse_args()
    model = open_model(arguments.model, LoadOptions(device="cpu"))
    examples = load_corpus(arguments.data, model.tokenizer, rows=100, max_tokens=64, seed=0).examples
    rows = [example.ids for example in examples if len(example.ids) == 64][:8]
    stitched = StitchedModel.whole(model.weights).replacing([1], RandomInit(model.architecture, 0))
    with tempfile.TemporaryDirectory() as folder:
        states = RowStates(Path(folder), rows)
        states.write(states.blocks[0], capture_states(model.weights, model.parts, rows, ["head"])["head"])
        head = read_head(model.architecture, model.parts.shell(model.weights))
        for objective in (objectives.NextTokenLoss(rows, [0] * 8), objectives.DistillationLoss(rows, head, states)):
            for trained in ([0, 1], None):
                with mock.patch.object(objectives, "head_loss", released_loss()):
                    before, exact = measure(stitched, trained, objective, False)
                for lowered in (False, True):
                    seconds, gradient = measure(stitched, trained, objective, lowered)
                    print(
                        f"{type(objective).__name__}, layers {trained or 'all'}, bfloat16 head {lowered}: "
                        f"{seconds:.3f} s against {before:.3f} s, {before / seconds:.2f} times as fast; "
                        f"the gradient is off by {(gradient - exact).norm() / exact.norm():.1e}"
                    )
