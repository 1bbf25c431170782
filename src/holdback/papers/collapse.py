"""EX-Priv's Theorem 1, that a wrong early layer makes all outputs alike, by simulation and in a trained model."""

import numpy as np
import torch

from holdback.core.option_groups import LoadOptions
from holdback.core.progress import Progress
from holdback.core.report import Chart, Series
from holdback.core.run import Run
from holdback.data.options import DataOptions
from holdback.model import replay
from holdback.model.batches import Batch
from holdback.model.devices import fast_matmul
from holdback.model.inputs import open_victim, read_corpus
from holdback.model.opening import Model
from holdback.model.stitching import to_device
from holdback.papers.collapse_theorem import simulate, spread
from holdback.papers.options import ReproductionOptions
from holdback.papers.result import Claim, ExperimentOutcome, agreement

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
_ROWS, _TOKENS = 6, 40


def measure(options: ReproductionOptions, progress: Progress) -> ExperimentOutcome:
    data = DataOptions(sources=options.data, max_tokens=_TOKENS)
    model = open_victim(options.model or DEFAULT_MODEL, LoadOptions(device=options.device), data, progress)
    rows = [
        example.ids
        for example in read_corpus(data, model, seed=options.seed, rows=_ROWS).examples
        if len(example.ids) > 2
    ]
    if not rows:
        return ExperimentOutcome(not_tried=("a trained model: no row of the data has more than two tokens",))
    batch, depth = Batch.of(rows, range(len(rows)), model.architecture.device), model.architecture.depth
    unmodified, replaced = _curves(model, batch, options.seed, progress)
    first, last, own = replaced[0][-1], replaced[-1][-1], unmodified[-1]
    claim = Claim(
        name="trained",
        statement="A random first layer collapses a trained model",
        paper="suggested",
        measured=f"spread {first:.2f}",
        value=first,
        agreement=agreement(first < min(last, own) / 2),
        note=f"The spread is {last:.2f} with a random last layer and {own:.2f} with none. Under half of both agrees.",
    )
    layers, name = tuple(map(float, range(depth))), model.source.name
    by_depth = Chart(
        title="A trained model: spread against depth",
        caption=f"{name}, on {len(rows)} rows. The first token is left out, since its state is huge in most models.",
        x_label="Layer",
        y_label="Spread of the tokens",
        series=(
            Series(label="Unmodified", x=layers, y=tuple(unmodified), style="dashed"),
            *(
                Series(label=f"Layer {index} random", x=layers, y=tuple(replaced[index]), style="line")
                for index in sorted({0, depth // 2, depth - 1})
            ),
        ),
    )
    by_place = Chart(
        title="A trained model: spread against α",
        caption=f"After the last layer of {name}, with one layer random.",
        x_label="α",
        y_label="Spread of the tokens",
        series=(
            Series(label="Unmodified", x=(0.0, 1.0), y=(own, own), style="dashed"),
            Series(
                label="One layer random", x=tuple((x + 1) / depth for x in layers), y=tuple(c[-1] for c in replaced)
            ),
        ),
    )
    return ExperimentOutcome(claims=(claim,), figures=(by_depth, by_place), models=(model.summary,))


@torch.no_grad()
def _curves(model: Model, batch: Batch, seed: int, progress: Progress) -> tuple[list[float], list[list[float]]]:
    """The spread after each layer: unmodified, and for each choice of the random layer."""
    architecture, depth = model.architecture, model.architecture.depth
    unmodified: list[float] = []
    variants: list[tuple[replay.Stream, list[float]]] = []
    with fast_matmul(architecture.device), progress.bar("Replacing each layer", depth * (depth + 1) / 2) as advance:
        own = replay.enter(architecture, model.parts.shell(model.weights), batch.ids).fork()
        for index in range(depth):
            layer, fresh = model.parts.layer(model.weights, index), architecture.fresh_layer(seed, index)
            to_device(fresh, architecture)
            variants.append((own.fork(), unmodified.copy()))
            for stream, curve in [(own, unmodified), *variants]:
                stream.step(index, fresh if stream is variants[-1][0] else layer)
                curve.append(_mean_spread(stream.hidden, batch))
            advance(len(variants))
    return unmodified, [curve for _, curve in variants]


def _mean_spread(hidden: torch.Tensor, batch: Batch) -> float:
    rows = zip(hidden.cpu().double().numpy(), batch.lengths.tolist(), strict=True)
    return float(np.mean([spread(row[1:length]) for row, length in rows]))


_NOT_TRIED = ("training: the replaced layer is random, and not one that an attack has fitted",)


def reproduce(options: ReproductionOptions, run: Run) -> ExperimentOutcome:
    progress = run.progress
    # A mistyped model or file should not cost the simulation.
    trained = measure(options, progress)
    progress.note("Simulating the theorem's network")
    return simulate(options.seed) + trained + ExperimentOutcome(not_tried=_NOT_TRIED)
