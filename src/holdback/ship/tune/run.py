"""One run of `tune`, from the data to the saved weights."""

import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from holdback.core.cache import digest
from holdback.core.codec import Settings, decode, encode
from holdback.core.disk import bytes_in, require_room
from holdback.core.errors import InputError
from holdback.core.migrations import migrate_result
from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import Progress
from holdback.core.results import RESULT_FILE, Versions, read_stored
from holdback.core.run import Run
from holdback.data import Corpus, check_sources, load_corpus
from holdback.model import adapters, folders
from holdback.model.architecture import Architecture
from holdback.model.devices import choose_device
from holdback.model.internals import Network
from holdback.ship.bundles import MANIFEST_FILE, Bundle, checksum, describe, open_bundle, read_manifest, write_manifest
from holdback.ship.halves.loading import load_public, save_public
from holdback.ship.serve.client import SplitClient
from holdback.ship.split.result import TuneResult
from holdback.ship.tune.options import TuneOptions
from holdback.ship.tune.states import FromStoredStates, Supplier, fetch_missing
from holdback.training.objectives import NextTokenLoss, Objective, RowStates
from holdback.training.schedule import Schedule, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import CHECKPOINT_BYTES, DivergedError, Trainer, mean_loss

_FULL_RATE, _LORA_RATE, _RATE_WIDTH = 1e-4, 1.5e-3, 576
"""The best rates in benchmarks/deploy_tune.py, and that model's width. Wider models need lower ones."""
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 200
_SHAPES_ROWS = ("seed", "max_tokens", "format", "columns", "delimiter", "encoding", "split", "trust_remote_code")
_SHAPES_WEIGHTS = (*_SHAPES_ROWS, "lora", "epochs", "learning_rate", "batch_tokens", "precision", "rows")
"""With the bundle and the rows, these name the folder of a run's checkpoints. Another order loses stopped runs."""
_INPUTS = ("public", "data", "url", "private_bundle")


@dataclasses.dataclass(frozen=True)
class _Finished:
    """Noted just before the weights appear, for a run that is stopped before it has written its result."""

    result: dict[str, Any]
    manifest_sha256: str


def tune_public(options: TuneOptions, run: Run) -> TuneResult:
    target = run.folder("tune") / ("public" if options.lora is None else "adapter")
    with run.distributed(choose_device(options.loading.device)) as world:
        if target.exists() or target.is_symlink():
            return _finished_before(options, run, target)
        if options.lora is not None:
            adapters.require_peft("--lora")
        check_sources(options.data.sources, options.data.reading)
        return _tune(options, run, world, target)


def _tune(options: TuneOptions, run: Run, world: ProcessGroup, target: Path) -> TuneResult:
    progress = run.progress
    public, private = _open(options, progress)
    loading = LoadOptions(
        device=options.loading.device, dtype="float32", trust_remote_code=options.loading.trust_remote_code
    )
    # Layers that will be sharded go to the device one at a time.
    weights = public.weights(loading if world.size == 1 else dataclasses.replace(loading, device="cpu"))
    corpus = _read_corpus(options, (private or public).tokenizer(loading), weights.architecture)
    rows = [example.ids for example in corpus.examples]

    def connect() -> Supplier:
        if private is not None:
            return Supplier.local(private, loading)
        return Supplier.remote(SplitClient(options.url or "", public.manifest.split_id))

    def build() -> tuple[Network, Any]:
        network = load_public(public, weights, objective)
        return network, _choose_parameters(options, weights.architecture, network, public.manifest.cut)

    saves = run.cache("training")
    # States that a server sent are kept apart from the owner's own, which a seal vouches for.
    name = digest(public.manifest.split_id, corpus.digest, private is None)
    states = Path(options.states or run.cache("states").path).expanduser() / name
    store = RowStates(states, rows)
    objective = FromStoredStates(NextTokenLoss(rows, [example.answer_start for example in corpus.examples]), store)
    network, wrapper = build()
    hardware = Hardware(
        world, options.training.precision == "bfloat16", options.training.recompute, options.training.micro_batch_tokens
    )
    trainee = Trainee(weights.architecture, network, hardware)
    state_bytes = sum(map(len, rows)) * weights.architecture.width * weights.architecture.dtype.itemsize
    trained = sum(parameter.numel() for parameter in trainee.trained.values())
    _require_room(options, states, state_bytes, saves.path, CHECKPOINT_BYTES * trained)
    # One process asks, so that the quota is checked once and pays once.
    fetched = world.broadcast(fetch_missing(store, rows, connect, progress) if world.is_main else None)

    rate = options.training.learning_rate or _default_rate(options, weights.architecture)
    checkpoints = saves.keyed(name, public.manifest.tuning_id, _values(options.settings(), _SHAPES_WEIGHTS)).path
    before, *losses = train(trainee, objective, options, rate, checkpoints, progress)
    held_out, training = divide(len(rows))

    def result(folder: Path) -> TuneResult:
        return TuneResult(
            command=options.command("tune"),
            versions=Versions.installed(),
            not_tried=("benchmarks: only the loss on rows held out from the same data was measured",),
            settings=options.settings(),
            model=dataclasses.replace(
                public.manifest.model, device=world.device.type, dtype=options.training.precision
            ),
            private_layers=public.manifest.private_layers,
            tuned=dataclasses.replace(describe(folder), folder=target.name),
            trained_parameters=trained,
            learning_rate=rate,
            training_rows=len(training),
            training_tokens=sum(len(rows[row]) for row in training),
            fetched_tokens=fetched,
            held_out_rows=len(held_out),
            loss_before=before,
            losses=tuple(losses),
            data=corpus.summaries,
        )

    gathered = trainee.gather() if world.size > 1 else {}
    if world.is_main:
        if gathered:
            network, wrapper = build()
            network.load_state_dict(gathered, strict=False)
        with folders.appearing_whole(target) as partial:
            _save(network, wrapper, public, private, partial)
            finished = _Finished(encode(result(partial)), checksum(partial / MANIFEST_FILE))
            run.cache("tuned").write(target.name, finished)
    saves.drop()
    return result(target)


def _require_room(options: TuneOptions, states: Path, state_bytes: int, saves: Path, save_bytes: int) -> None:
    """Before any of the quota is spent."""
    for_states, for_saves = state_bytes - bytes_in(states), save_bytes - bytes_in(saves)
    if options.states:
        require_room(states, for_states, "lower --rows", flag="--states")
        require_room(saves, for_saves)
    else:
        require_room(saves, for_states + for_saves, "lower --rows")


def _finished_before(options: TuneOptions, run: Run, target: Path) -> TuneResult:
    """Weights are never overwritten, but their own run may still write its result."""
    if not (manifest := target / MANIFEST_FILE).is_file() or not read_manifest(manifest).tuned:
        folders.refuse_to_overwrite(target)
    done = run.cache("tuned").read(target.name, _Finished)
    if done is not None and done.manifest_sha256 == checksum(manifest):
        result = decode(TuneResult, migrate_result(done.result))
        is_written = (target.parent / RESULT_FILE).exists() and read_stored(target.parent)["command"] == result.command
        names = (*_INPUTS, *_SHAPES_WEIGHTS)
        if not is_written and _values(options.settings(), names) == _values(result.settings, names):
            return result
    raise InputError(
        f"{target} holds the finished weights of an earlier run, which are never overwritten",
        "Use them as they are, or choose another --out.",
    )


def _values(settings: Settings, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names}


def divide(count: int) -> tuple[range, range]:
    """The held-out rows and the training rows. They are in random order already."""
    held_out = max(1, min(_MOST_HELD_OUT, int(count * _HELD_OUT_SHARE)))
    return range(held_out), range(held_out, count)


def train(
    trainee: Trainee, objective: Objective, options: TuneOptions, rate: float, saves: Path | None, progress: Progress
) -> list[float]:
    """The held-out loss at the start and after each epoch."""
    held_out, training = divide(len(objective.rows))
    epochs = [
        steps_by_tokens(objective.rows, training, options.training.batch_tokens, f"{options.seed}/{epoch}")
        for epoch in range(options.training.epochs)
    ]
    stops = [0, *itertools.accumulate(map(len, epochs))]
    trainer = Trainer(trainee, objective, [step for steps in epochs for step in steps], Schedule(rate), saves)
    with progress.bar(f"Training for {stops[-1]:,} steps", stops[-1]) as advance:
        advance(trainer.done)
        for stop in stops[len(trainer.notes) :]:
            trainer.run_to(stop, advance)
            trainer.notes.append(mean_loss(trainee, objective, held_out))
    if not torch.tensor(trainer.notes).isfinite().all():
        raise DivergedError
    return trainer.notes


def _default_rate(options: TuneOptions, architecture: Architecture) -> float:
    rate = _FULL_RATE if options.lora is None else _LORA_RATE
    return float(f"{rate * min(1, _RATE_WIDTH / architecture.width):.2g}")


def _open(options: TuneOptions, progress: Progress) -> tuple[Bundle, Bundle | None]:
    progress.note(f"Opening {options.public}")
    public = open_bundle(options.public, "public")
    if public.manifest.cut == public.manifest.model.depth:
        raise InputError(f"{options.public} holds no layer to tune", "Ask its owner for a split with public layers.")
    private = None if options.private_bundle is None else open_bundle(options.private_bundle, "private")
    if private is not None:
        public.require_same_split(private)
    return public, private


def _read_corpus(options: TuneOptions, tokenizer: Any, architecture: Architecture) -> Corpus:
    longest = min(options.data.max_tokens, architecture.context_length or options.data.max_tokens)
    loading = options.data.reading
    corpus = load_corpus(
        options.data.sources, tokenizer, rows=options.rows, max_tokens=longest, seed=options.seed, options=loading
    )
    if len(corpus.examples) < 2:
        raise InputError("The data has one usable row, and one is held out", "Give --data more examples.")
    if (largest := max(max(example.ids) for example in corpus.examples)) >= architecture.vocabulary_size:
        raise InputError(
            f"The data has the token {tokenizer.decode([largest])!r}, for which the model has no embedding",
            "Take it out of the data.",
        )
    return corpus


def _choose_parameters(options: TuneOptions, architecture: Architecture, network: Network, cut: int) -> Any:
    """Returns PEFT's wrapper, if there is one. The shell stays fixed, since the private half has a copy of it."""
    if options.lora is not None:
        return adapters.add_lora(architecture, network, cut, options.lora, options.seed)
    network.requires_grad_(False)
    architecture.layers(network)[cut:].requires_grad_(True)
    return None


def _save(network: Network, wrapper: Any, public: Bundle, private: Bundle | None, folder: Path) -> None:
    # Tuning a customer's weights does not make them the owner's.
    secret = private.manifest.secret if private is not None and public.is_sealed_by(private) else None
    if wrapper is None:
        save_public(network, public, folder, secret)
        return
    # PEFT would write the bundle's path on this machine into a file that is handed on.
    wrapper.active_peft_config.base_model_name_or_path = public.source.repository or public.source.folder.resolve().name
    adapters.save_lora(wrapper, folder)
    base = public.manifest.tuning_id
    manifest = dataclasses.replace(public.manifest, kind="adapter", tuned=True, base=base, unchecked_files=())
    write_manifest(folder, manifest, adapters.ADAPTER_FILES, secret)
