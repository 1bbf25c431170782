"""The groups of options that several commands share. That of the data is in `holdback.data.options`."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from holdback.core.errors import InputError
from holdback.core.options import Options, option

MODEL_HELP = "A hub name (`owner/model`, or `owner/model@revision`) or a folder, of a model or of a PEFT adapter."


def seed_option() -> Any:
    return option(0, "The same seed gives the same numbers.", between=(0, 2**31))


def epsilon_option() -> Any:
    return option(0.2, "The tolerance ε, above 0 and at most 1. Smaller is stricter.", positive=1)


def junit_option() -> Any:
    return option(None, "Write each verdict to this JUnit file.", panel="Output", takes="PATH", stored=False)


def shard_option() -> Any:
    help = "The size of a file of weights, which is also about the memory needed."
    return option(512, help, panel="Output", between=(1, 2**20))


def require_scheme(target: str) -> None:
    """For an argument that may be a model or a server's address."""
    if re.match(r"[\w.-]+:\d+(/|$)", target) and not Path(target).exists():
        raise InputError("An address needs its scheme", "Give one such as http://localhost:8080/v1.")


def require_layers_once(private: str | None, plan: str | None) -> None:
    if (private is None) == (plan is None):
        raise InputError("The private layers must be named once", "Give either --private LAYERS or --plan DIR.")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    """How a model is opened, and where it runs."""

    device: str = option("auto", "auto, cpu, cuda, cuda:N or mps.", panel="Model")
    dtype: str = option("auto", "The precision to compute in: auto, float32, bfloat16 or float16.", panel="Model")
    trust_remote_code: bool = option(False, "Run the model's own Python code.", panel="Model")
    tokenizer: str | None = option(
        None, "Take the tokenizer from this hub name or folder.", panel="Model", takes="PATH"
    )
    allow_pickle: bool = option(False, "Read pytorch_model.bin if there are no safetensors.", panel="Model")

    # The rest are set by the code that opens a model, and are no flags.
    stream: bool = False
    """Hold one layer at a time even if the whole model would fit."""
    fallback_base: str | None = None
    """What an adapter is applied to if the base that it names cannot be used."""
    dequantise: bool = False
    """Unpack quantised weights. They are too coarse to score or to write again, so only a suspect's are."""

    def with_base(self, base: "BaseOptions") -> Self:
        return replace(self, fallback_base=base.first)


@dataclass(frozen=True, kw_only=True)
class BaseOptions(Options):
    """What the owner says of the public models that theirs comes from."""

    names: tuple[str, ...] = option(
        (),
        "State that this base is public; repeat for a merge. It adds to the bases that the model's files name.",
        name="base",
        takes="PATH",
    )
    none: bool = option(False, "State that no public base model exists.", name="no_base")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.names and self.none:
            raise InputError("--base and --no-base contradict each other", "Leave one out.")

    @property
    def first(self) -> str | None:
        return self.names[0] if self.names else None


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    """None leaves a choice to the command, whose result says what it chose."""

    epochs: int | None = option(
        None, "Passes over the model's answers. Default: 1.", panel="Training", between=(1, 1000)
    )
    learning_rate: float | None = option(None, "Default: searched for.", panel="Training", positive=math.inf)
    batch_tokens: int | None = option(
        None, "Tokens per step. Default: 512, or more in a long run.", panel="Training", between=(2, 2**24)
    )
    precision: str = option(
        "auto",
        "Of matrix products: float32, bfloat16, or auto, which takes bfloat16 where it is harmless.",
        panel="Training",
        choices=("auto", "float32", "bfloat16"),
    )
    # These two change what training holds at once, and not its result.
    micro_batch_tokens: int = option(
        2048, "The most tokens in memory at once; gradients add up.", panel="Training", between=(2, 2**24)
    )
    recompute: bool = option(False, "Save memory by activation checkpointing.", panel="Training")


@dataclass(frozen=True, kw_only=True)
class BenchmarkOptions(Options):
    tasks: tuple[str, ...] = option(
        (), "paper, or lm-eval tasks with commas between.", name="benchmarks", panel="Benchmarks", commas=True
    )
    data: str | None = option(
        None, "A folder of local copies of the tasks' data.", name="benchmark_data", panel="Benchmarks", takes="PATH"
    )
    rows: int | None = option(
        None, "Score only this many rows of each task.", name="benchmark_rows", panel="Benchmarks", between=(1, 10**9)
    )
    run_generated_code: bool = option(False, "Run the programs that models write, in a sandbox.", panel="Benchmarks")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.tasks:
            self.refuse(("benchmark_data", "benchmark_rows", "run_generated_code"), "does nothing without --benchmarks")


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    """How a server that holdback calls may be treated."""

    authorized: bool = option(
        False, "State that you own this server or may test it. Needed beyond loopback.", panel="Server"
    )
    served_model: str | None = option(None, "The model to ask for, if the server has several.", panel="Server")
    route: tuple[str, ...] = option((), "Probe only this path. Repeat for more. Default: all known.", panel="Server")
    budget: int = option(5000, "The most requests to send.", panel="Server", between=(1, 10**12))
    rate: float = option(20.0, "The most requests a second. They go one at a time.", panel="Server", positive=math.inf)
    timeout: float = option(120.0, "The seconds to wait for one reply.", panel="Server", positive=86_400)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rate < 1e-3:
            raise InputError("--rate is below 0.001", "Give a value within that limit.")


@dataclass(frozen=True, kw_only=True)
class ListenOptions(Options):
    """Where a server that holdback runs can be reached."""

    host: str = option("127.0.0.1", "The address to listen on.", panel="Network")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", panel="Network", between=(0, 65535))
    tls_cert: str | None = option(None, "Serve HTTPS with this PEM certificate.", panel="Network", takes="PATH")
    tls_key: str | None = option(None, "The certificate's PEM key.", panel="Network", takes="PATH")


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    """The command line has these for every command that writes a result. Python has `out` and `progress`."""

    out: str | None = option(
        None, "The run folder. Default: one under holdback-runs/.", panel="Output", takes="PATH", stored=False
    )
    json: bool = option(False, "Print the result as JSON, and nothing else, on stdout.", panel="Output", stored=False)
    quiet: bool = option(False, "Show no progress.", panel="Output", stored=False)
