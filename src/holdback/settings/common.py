"""The groups of flags that several commands share."""

import math
from dataclasses import dataclass

from holdback.errors import InputError
from holdback.settings.flags import Flags, argument, option

BUDGET, RATE, TIMEOUT = 5000, 20.0, 120.0
MODEL_HELP = "A hub name (`owner/model`, or `owner/model@revision`) or a folder, of a model or of a PEFT adapter."


@dataclass(frozen=True, kw_only=True)
class SeedFlag(Flags):
    seed: int = option(0, "The same seed gives the same numbers.", between=(0, 2**31))


@dataclass(frozen=True, kw_only=True)
class DeviceFlag(Flags):
    device: str = option("auto", "auto, cpu, cuda, cuda:N or mps.", panel="Model")


@dataclass(frozen=True, kw_only=True)
class DtypeFlag(Flags):
    dtype: str = option("auto", "The precision to compute in: auto, float32, bfloat16 or float16.", panel="Model")


@dataclass(frozen=True, kw_only=True)
class RemoteCodeFlag(Flags):
    trust_remote_code: bool = option(False, "Run the model's own Python code.", panel="Model")


@dataclass(frozen=True, kw_only=True)
class ShardFlag(Flags):
    shard_mib: int = option(
        512, "The size of a file of weights, which is also about the memory needed.", panel="Output", between=(1, 2**20)
    )


@dataclass(frozen=True, kw_only=True)
class LoadSettings(RemoteCodeFlag, DtypeFlag, DeviceFlag):
    tokenizer: str | None = option(None, "Take the tokenizer from this hub name or folder.", panel="Model")
    allow_pickle: bool = option(False, "Read pytorch_model.bin if there are no safetensors.", panel="Model")


@dataclass(frozen=True, kw_only=True)
class DataSettings(SeedFlag):
    data: tuple[str, ...] = option((), "A file, folder or hub data set. Repeat to mix evenly.", panel="Data")
    max_tokens: int = option(512, "Cut rows to this many tokens.", panel="Data", between=(2, 2**20))
    format: str | None = option(
        None, "text, json, jsonl, csv, tsv, xlsx or parquet, if the name does not say.", panel="Data"
    )
    columns: str | None = option(None, "The text column, or a mapping such as `prompt=q,completion=a`.", panel="Data")
    delimiter: str | None = option(None, "The character between a table's cells.", panel="Data")
    encoding: str | None = option(None, "The files' text encoding.", panel="Data")
    split: str | None = option(None, "The split of a data set.", panel="Data")


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Flags):
    """They change what training holds at once, and not its result."""

    micro_batch_tokens: int = option(
        2048, "The most tokens in memory at once; gradients add up.", panel="Training", between=(2, 2**24)
    )
    recompute: bool = option(False, "Save memory by activation checkpointing.", panel="Training")


@dataclass(frozen=True, kw_only=True)
class BenchmarkSettings(Flags):
    benchmarks: tuple[str, ...] = option(
        (), "paper, or lm-eval tasks with commas between.", panel="Benchmarks", commas=True
    )
    benchmark_data: str | None = option(None, "A folder of local copies of the tasks' data.", panel="Benchmarks")
    benchmark_rows: int | None = option(
        None, "Score only this many rows of each task.", panel="Benchmarks", between=(1, 10**9)
    )
    run_generated_code: bool = option(False, "Run the programs that models write, in a sandbox.", panel="Benchmarks")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.benchmarks:
            self.refuse(("benchmark_data", "benchmark_rows", "run_generated_code"), "does nothing without --benchmarks")


@dataclass(frozen=True, kw_only=True)
class VictimSettings(LoadSettings, DataSettings):
    """A model, its public base, and the text that it is measured on."""

    model: str = argument(MODEL_HELP)
    base: str | None = option(
        None,
        "State that this base is public; repeat for a merge. It adds to the bases that the model's files name.",
        rest="other_bases",
    )
    other_bases: tuple[str, ...] = option((), "The later values of --base.")
    no_relative: bool = option(False, "State that no public base model exists.")
    epsilon: float = option(0.2, "The tolerance ε, above 0 and at most 1. Smaller is stricter.", positive=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.base and self.no_relative:
            raise InputError("--base and --no-base contradict each other", "Leave one out.")

    @property
    def bases(self) -> tuple[str, ...]:
        return (self.base, *self.other_bases) if self.base else ()


@dataclass(frozen=True, kw_only=True)
class ConnectionSettings(Flags):
    """How a server may be treated."""

    authorized: bool = option(
        False, "State that you own this server or may test it. Needed beyond loopback.", panel="Server"
    )
    served_model: str | None = option(None, "The model to ask for, if the server has several.", panel="Server")
    route: tuple[str, ...] = option((), "Probe only this path. Repeat for more. Default: all known.", panel="Server")
    budget: int = option(BUDGET, "The most requests to send.", panel="Server", between=(1, 10**12))
    rate: float = option(RATE, "The most requests a second. They go one at a time.", panel="Server", positive=math.inf)
    timeout: float = option(TIMEOUT, "The seconds to wait for one reply.", panel="Server", positive=86_400)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rate < 1e-3:
            raise InputError("--rate is below 0.001", "Give a value within that limit.")


@dataclass(frozen=True, kw_only=True)
class ListenSettings(Flags):
    host: str = option("127.0.0.1", "The address to listen on.", panel="Network")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", panel="Network", between=(0, 65535))
    tls_cert: str | None = option(None, "Serve HTTPS with this PEM certificate.", panel="Network")
    tls_key: str | None = option(None, "The certificate's PEM key.", panel="Network")


@dataclass(frozen=True, kw_only=True)
class JunitFlag(Flags):
    junit: str | None = option(None, "Write each verdict to this JUnit file.", panel="Output")


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Flags):
    out: str | None = option(None, "The run folder. Default: one under holdback-runs/.", panel="Output")
    json: bool = option(False, "Print the result as JSON, and nothing else, on stdout.", panel="Output")
    quiet: bool = option(False, "Show no progress.", panel="Output")
