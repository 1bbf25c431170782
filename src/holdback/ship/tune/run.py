"""One run of `tune`, from the data to the saved weights."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from holdback.core.cache import digest
from holdback.core.codec import Settings, decode, encode
from holdback.core.disk import bytes_in, require_room
from holdback.core.errors import InputError
from holdback.core.migrations import migrate_result
from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import Progress
from holdback.core.results import RESULT_FILE, ModelSummary, Versions, read_stored
from holdback.core.run import Run
from holdback.data import Corpus, check_sources, load_corpus
from holdback.model import adapters, folders
from holdback.model.architecture import Architecture
from holdback.model.devices import choose_device
from holdback.model.internals import Network
from holdback.model.opening import open_model
from holdback.ship.bundles import (
    MANIFEST_FILE,
    Bundle,
    checksum,
    describe,
    is_bundle,
    open_bundle,
    public_name,
    read_manifest,
    write_manifest,
)
from holdback.ship.halves.loading import load_public, save_public
from holdback.ship.serve.client import SplitClient
from holdback.ship.split.result import TuneResult
from holdback.ship.tune.options import TuneOptions
from holdback.ship.tune.states import FromStoredStates, Supplier, fetch_missing
from holdback.ship.tune.training import answers_of, divide, hardware_of, learning_rate, train, train_lora
from holdback.training.objectives import RowStates
from holdback.training.trainee import Trainee
from holdback.training.trainer import CHECKPOINT_BYTES

_SHAPES_ROWS = ("seed", "max_tokens", "format", "columns", "delimiter", "encoding", "split", "trust_remote_code")
_SHAPES_WEIGHTS = (*_SHAPES_ROWS, "lora", "epochs", "learning_rate", "batch_tokens", "precision", "rows")
"""With the bundle and the rows, these name the folder of a run's checkpoints. Another order loses stopped runs."""
_INPUTS = ("public", "data", "url", "private_bundle", "tokenizer")


@dataclasses.dataclass(frozen=True)
class _Finished:
    """Noted just before the weights appear, for a run that is stopped before it has written its result."""

    result: dict[str, Any]
    manifest_sha256: str
    """Or that of the tensors, for an ordinary adapter, which has no manifest."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Outcome:
    model: ModelSummary
    private_layers: tuple[int, ...]
    corpus: Corpus
    parameters: int
    rate: float
    losses: list[float]
    fetched_tokens: int = 0


def tune_public(options: TuneOptions, run: Run) -> TuneResult:
    target = run.folder("tune") / ("public" if options.lora is None else "adapter")
    with run.distributed(choose_device(options.loading.device)) as world:
        if target.exists() or target.is_symlink():
            return _finished_before(options, run, target)
        check_sources(options.data.sources, options.data.reading)
        if options.url is None and options.private_bundle is None and not is_bundle(options.public, "public"):
            options.check_for_model()
            return _tune_model(options, run, world, target)
        options.check_for_bundle()
        if options.lora is not None:
            adapters.require_peft("--lora")
        return _tune_split(options, run, world, target)


def _tune_model(options: TuneOptions, run: Run, world: ProcessGroup, target: Path) -> TuneResult:
    """An ordinary LoRA, for which nothing leaves this machine."""
    assert options.lora is not None
    run.progress.note(f"Opening {options.public}")
    model = open_model(options.public, dataclasses.replace(options.loading, dtype="float32", stream=True))
    corpus = _read_corpus(options, model.tokenizer, model.architecture)
    saves = run.cache("training")
    shaping = _values(options.settings(), _SHAPES_WEIGHTS)
    checkpoints = saves.keyed(model.summary.fingerprint, corpus.digest, shaping).path
    trained = train_lora(
        model,
        corpus.examples,
        options.lora,
        options.training,
        seed=options.seed,
        world=world,
        saves=checkpoints,
        progress=run.progress,
    )
    outcome = _Outcome(
        model=model.summary,
        private_layers=(),
        corpus=corpus,
        parameters=sum(down.numel() + up.numel() for down, up in trained.lora.matrices.values()),
        rate=learning_rate(options.training, model.architecture, lora=True),
        losses=trained.losses,
    )
    if world.is_main:
        with folders.appearing_whole(target) as partial:
            trained.lora.save(partial, public_name(model.source))
            _note_finished(run, target, partial, _result(options, world, outcome, partial, target))
    saves.drop()
    return _result(options, world, outcome, target, target)


def _tune_split(options: TuneOptions, run: Run, world: ProcessGroup, target: Path) -> TuneResult:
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
    objective = FromStoredStates(answers_of(corpus.examples), store)
    network, wrapper = build()
    trainee = Trainee(weights.architecture, network, hardware_of(options.training, world))
    state_bytes = sum(map(len, rows)) * weights.architecture.width * weights.architecture.dtype.itemsize
    trained = sum(parameter.numel() for parameter in trainee.trained.values())
    _require_room(options, states, state_bytes, saves.path, CHECKPOINT_BYTES * trained)
    # One process asks, so that the quota is checked once and pays once.
    fetched = world.broadcast(fetch_missing(store, rows, connect, progress) if world.is_main else None)

    rate = learning_rate(options.training, weights.architecture, lora=options.lora is not None)
    checkpoints = saves.keyed(name, public.manifest.tuning_id, _values(options.settings(), _SHAPES_WEIGHTS)).path
    outcome = _Outcome(
        model=public.manifest.model,
        private_layers=public.manifest.private_layers,
        corpus=corpus,
        parameters=trained,
        rate=rate,
        losses=train(trainee, objective, options.training, options.seed, rate, checkpoints, progress),
        fetched_tokens=fetched,
    )
    gathered = trainee.gather() if world.size > 1 else {}
    if world.is_main:
        if gathered:
            network, wrapper = build()
            network.load_state_dict(gathered, strict=False)
        with folders.appearing_whole(target) as partial:
            _save(network, wrapper, public, private, partial)
            _note_finished(run, target, partial, _result(options, world, outcome, partial, target))
    saves.drop()
    return _result(options, world, outcome, target, target)


def _result(options: TuneOptions, world: ProcessGroup, outcome: _Outcome, written: Path, target: Path) -> TuneResult:
    """The weights are at `written`, and will be at `target`."""
    examples = outcome.corpus.examples
    held_out, training = divide(len(examples))
    return TuneResult(
        command=options.command("tune"),
        versions=Versions.installed(),
        not_tried=("benchmarks: only the loss on rows held out from the same data was measured",),
        settings=options.settings(),
        model=dataclasses.replace(outcome.model, device=world.device.type, dtype=options.training.precision),
        private_layers=outcome.private_layers,
        tuned=dataclasses.replace(describe(written), folder=target.name),
        trained_parameters=outcome.parameters,
        learning_rate=outcome.rate,
        training_rows=len(training),
        training_tokens=sum(len(examples[row].ids) for row in training),
        fetched_tokens=outcome.fetched_tokens,
        held_out_rows=len(held_out),
        loss_before=outcome.losses[0],
        losses=tuple(outcome.losses[1:]),
        data=outcome.corpus.summaries,
    )


def _note_finished(run: Run, target: Path, written: Path, result: TuneResult) -> None:
    run.cache("tuned").write(target.name, _Finished(encode(result), checksum(_telling_file(written))))


def _telling_file(folder: Path) -> Path:
    """The file whose checksum tells one run's weights from another's."""
    manifest = folder / MANIFEST_FILE
    return manifest if manifest.is_file() else folder / "adapter_model.safetensors"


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
    telling = _telling_file(target)
    if not telling.is_file() or (telling.name == MANIFEST_FILE and not read_manifest(telling).tuned):
        folders.refuse_to_overwrite(target)
    done = run.cache("tuned").read(target.name, _Finished)
    if done is not None and done.manifest_sha256 == checksum(telling):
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
    return {name: getattr(settings, name, None) for name in names}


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
