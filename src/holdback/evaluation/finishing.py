"""What is done with a trained replica before it is thrown away: benchmarks, and saving it."""

import shutil
from pathlib import Path
from typing import Any

import torch

from holdback.evaluation.lm_eval import RowScores, Suite
from holdback.model.assembly import assemble, make_ordinary
from holdback.model.internals import Network, quiet
from holdback.model.matmul import fast_matmul
from holdback.model.opening import Model
from holdback.model.stitching import StitchedModel
from holdback.run.cache import Cache
from holdback.run.files import cannot_write
from holdback.run.process_group import ProcessGroup
from holdback.run.progress import Progress
from holdback.settings.verify import AttackSettings
from holdback.training.trainee import Trainee

REPLICAS_FOLDER = "replicas"


class Finisher:
    """The first process does this alone, on a whole model."""

    def __init__(
        self, victim: Model, settings: AttackSettings, store: Cache, world: ProcessGroup, progress: Progress
    ) -> None:
        self._victim, self._settings, self._store, self._world, self._progress = (
            victim,
            settings,
            store,
            world,
            progress,
        )
        self._suite = None
        if settings.benchmarks and world.is_main:
            progress.note("Loading the benchmarks")
            data = Path(settings.benchmark_data).expanduser() if settings.benchmark_data else None
            rows, run_code = settings.benchmark_rows, settings.run_generated_code
            self._suite = Suite(settings.benchmarks, data=data, rows=rows, run_code=run_code)

    @property
    def not_tried(self) -> list[str]:
        if not self._settings.benchmarks:
            return ["benchmarks: none were asked for with --benchmarks"]
        return [f"benchmarks: {sentence}" for sentence in (self._suite.not_tried if self._suite else ())]

    def victim_scores(self) -> RowScores:
        def score() -> RowScores:
            return (
                self._suite and self._score(assemble(StitchedModel.whole(self._victim.weights)), "The victim")
            ) or {}

        scores: RowScores = self._store.once("victim-benchmarks", dict[str, Any], score)
        return scores

    def finish(self, name: str, label: str, stitched: StitchedModel, trainee: Trainee) -> dict[str, Any]:
        outcome: dict[str, Any] = {"benchmarks": None, "saved": None}
        if not (self._settings.benchmarks or self._settings.save_replicas):
            return outcome
        trained = trainee.gather()
        if self._world.is_main:
            network = assemble(stitched)
            network.load_state_dict(trained, strict=False)
            outcome["benchmarks"] = self._score(network, label)
            if self._settings.save_replicas and make_ordinary(stitched, network):
                outcome["saved"] = self._save(network, f"{REPLICAS_FOLDER}/{name}")
        return outcome

    def _score(self, network: Network, label: str) -> RowScores | None:
        if self._suite is None:
            return None
        self._progress.note(f"{label}: running the benchmarks")
        with torch.no_grad(), fast_matmul(self._world.device), quiet():
            return self._suite.score(network.to(self._world.device), self._victim.tokenizer)

    def _save(self, network: Network, name: str) -> str:
        partial, root = self._store.path / "saving", self._store.run_folder
        try:
            shutil.rmtree(partial, ignore_errors=True)
            with quiet():
                network.save_pretrained(partial)
                self._victim.tokenizer.save_pretrained(partial)
            (root / REPLICAS_FOLDER).mkdir(mode=0o700, exist_ok=True)
            (root / name).parent.mkdir(exist_ok=True)
            # One that is there is from this same run, killed before it could note the fact.
            shutil.rmtree(root / name, ignore_errors=True)
            partial.rename(root / name)
        except OSError as error:
            raise cannot_write(root / name, error) from error
        return name
