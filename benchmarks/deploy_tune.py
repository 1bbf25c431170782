"""What `tune` gains on the public layers of SmolLM2-135M, beside tuning the whole model on the same task.

Both get the same rows, steps and trainer, and each gets the best of the same learning rates. The whole model trains
every parameter, its embedding included. The gain is the fall in the loss on held-out answers.
"""

import tempfile
from pathlib import Path

import holdback
from benchmarks.common import parser, step
from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import SILENT
from holdback.data import load_corpus
from holdback.model.opening import open_model
from holdback.model.stitching import StitchedModel
from holdback.ship.tune.options import TuneOptions
from holdback.ship.tune.training import train
from holdback.training.objectives import NextTokenLoss
from holdback.training.trainee import Hardware, Trainee

MODEL = "HuggingFaceTB/SmolLM2-135M"


def whole(flags, rate):
    model = open_model(MODEL, LoadOptions(device=flags["device"], dtype="float32"))
    settings = TuneOptions.of(dict(public="none", url="none", **flags))
    examples = load_corpus(
        settings.data.sources,
        model.tokenizer,
        rows=settings.rows,
        max_tokens=settings.data.max_tokens,
        seed=settings.seed,
    ).examples
    objective = NextTokenLoss([example.ids for example in examples], [example.answer_start for example in examples])
    trainee = Trainee.of(StitchedModel.whole(model.weights), None, Hardware(ProcessGroup(model.architecture.device)))
    before, after = train(trainee, objective, settings.training, settings.seed, rate, None, SILENT)
    return {"before": before, "gain": before - after}


def public(flags, rate, halves, layers, lora):
    folder = halves / layers
    if not folder.exists():
        holdback.split(
            MODEL, private=layers, accept_leak=True, publish_settings=True, device=flags["device"], out=folder
        )
    with tempfile.TemporaryDirectory() as out:
        result = holdback.tune(
            folder / "public", private_bundle=folder / "private", learning_rate=rate, lora=lora, out=out, **flags
        )
    return {
        "before": result.loss_before,
        "gain": result.loss_before - result.losses[-1],
        "tokens": result.training_tokens,
    }


def best(name, rates, measure):
    return max(step(f"{name}-{rate:g}", lambda rate=rate: measure(rate))["gain"] for rate in rates)


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--rows", type=int, default=2000)
    command.add_argument("--device", default="auto")
    command.add_argument("--rates", type=float, nargs="+", default=[3e-5, 1e-4, 3e-4, 1e-3])
    command.add_argument("--private", nargs="+", default=["0", "0-3"])
    command.add_argument("--lora", type=int, help="also tune an adapter of this rank, at five times each rate")
    arguments = command.parse_args()
    flags = {"data": tuple(arguments.data), "rows": arguments.rows, "device": arguments.device}
    name = f"tune-{'-'.join(Path(source).stem for source in arguments.data)}-{arguments.rows}"
    baseline = best(f"{name}-whole", arguments.rates, lambda rate: whole(flags, rate))
    with tempfile.TemporaryDirectory() as halves:
        runs = [(layers, None) for layers in arguments.private]
        for layers, lora in runs + [(arguments.private[0], arguments.lora)] * bool(arguments.lora):
            gain = best(
                f"{name}-private-{layers}-{f'lora-{lora}' if lora else 'full'}",
                [rate * (5 if lora else 1) for rate in arguments.rates],
                lambda rate, layers=layers, lora=lora: public(flags, rate, Path(halves), layers, lora),
            )
            print(f"private {layers}, LoRA {lora}: {gain / baseline:.1%} of the whole model's gain of {baseline:.3f}")
