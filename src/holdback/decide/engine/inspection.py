"""What is done with a finished surrogate before it is thrown away: benchmarks, the defence's tests, and saving it."""

import shutil
from dataclasses import dataclass, replace
from typing import Any

import torch

from holdback.core.cache import Cache
from holdback.core.files import cannot_write
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import Progress
from holdback.decide.lm_eval import RowScores, Suite
from holdback.decide.verify.options import AttackOptions
from holdback.defences.defence import Defence
from holdback.defences.records import TraceRecord
from holdback.model.devices import fast_matmul
from holdback.model.folders import write_tokenizer_and_code
from holdback.model.internals import Network, quiet
from holdback.model.opening import Model
from holdback.model.stitching import StitchedModel, assemble, make_ordinary

SAVED_FOLDER = "replicas"


@dataclass(frozen=True)
class Inspection:
    benchmarks: dict[str, Any] | None = None
    saved: str | None = None
    traces: tuple[TraceRecord, ...] = ()


class Inspector:
    def __init__(
        self, victim: Model, options: AttackOptions, cache: Cache, world: ProcessGroup, progress: Progress
    ) -> None:
        self._victim = victim
        self._options = options
        self._cache = cache
        self._world = world
        self._progress = progress
        if options.benchmarks.tasks:
            progress.note("Loading the benchmarks")
        self._suite = Suite.of(options.benchmarks)

    @property
    def not_tried(self) -> list[str]:
        if not self._options.benchmarks.tasks:
            return ["benchmarks: none were asked for with --benchmarks"]
        return [f"benchmarks: {sentence}" for sentence in (self._suite.not_tried if self._suite else ())]

    def has_work(self, defence: Defence | None) -> bool:
        examines = defence is not None and type(defence).examine is not Defence.examine
        return bool(self._options.benchmarks.tasks or self._options.save_replicas or examines)

    def victim_scores(self) -> RowScores:
        whole = StitchedModel.whole(self._victim.weights)

        def score() -> Inspection:
            return Inspection(self._score(whole, "The victim", self._cache / "victim"))

        return self._cache.once("victim-benchmarks", Inspection, score).benchmarks or {}

    def inspect(
        self, cache: Cache, name: str, label: str, surrogate: StitchedModel, defence: Defence | None, seed: int
    ) -> Inspection:
        """All processes share the benchmarks, whose finished parts `cache` keeps. The first does the rest."""
        benchmarks = self._score(surrogate, label, cache)
        if not self._world.is_main:
            return Inspection()
        traces = tuple(replace(record, seed=seed) for record in defence.examine(surrogate)) if defence else ()
        saved = None
        if self._options.save_replicas:
            network = assemble(surrogate)
            if make_ordinary(surrogate, network):
                saved = self._save(network, f"{SAVED_FOLDER}/{name}")
        return Inspection(benchmarks, saved, traces)

    def _score(self, model: StitchedModel, label: str, cache: Cache) -> RowScores | None:
        if self._suite is None:
            return None
        self._progress.note(f"{label}: running the benchmarks")
        self._victim.parts.clear()
        with torch.no_grad(), fast_matmul(self._world.device), quiet():
            network = assemble(model).to(self._world.device)
            return self._suite.score(network, self._victim.tokenizer, world=self._world, cache=cache)

    def _save(self, network: Network, name: str) -> str:
        partial = self._cache.path / "saving"
        root = self._cache.run_folder
        try:
            shutil.rmtree(partial, ignore_errors=True)
            with quiet():
                network.save_pretrained(partial)
            write_tokenizer_and_code(self._victim, partial)
            (root / SAVED_FOLDER).mkdir(mode=0o700, exist_ok=True)
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            # One that is there is from this same run: from a smaller budget, or killed before it could be noted.
            shutil.rmtree(root / name, ignore_errors=True)
            partial.rename(root / name)
        except OSError as error:
            raise cannot_write(root / name, error) from error
        return name
