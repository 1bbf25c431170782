"""`split`: one checkpoint into a public and a private bundle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from holdback.deployment.bundles import writing
from holdback.deployment.bundles.auxiliary_files import save_companions
from holdback.deployment.bundles.card import write_card
from holdback.deployment.bundles.leaks import refuse_leaks
from holdback.deployment.bundles.manifest import MANIFEST_FILE, Kind, Manifest, checksum, read_manifest, write_manifest
from holdback.deployment.bundles.opening import Bundle, open_bundle
from holdback.deployment.halves.cuts import check_cut, cut_of
from holdback.inputs import private_layers
from holdback.model.internals import names_in_memory
from holdback.model.opening import Model, open_model
from holdback.model.options import LoadOptions
from holdback.model.tensors import TensorFiles
from holdback.results.common import Versions
from holdback.results.deployment import SplitResult
from holdback.run.run import Run
from holdback.settings.split import SplitSettings


@dataclass(frozen=True)
class _Sides:
    """Names as on disk. The shell is on both sides."""

    public: list[str]
    private: list[str]
    guarded: list[str]
    """The private layers' parameters."""


def split_model(settings: SplitSettings, run: Run) -> SplitResult:
    out, progress = run.folder("split"), run.progress
    progress.note(f"Opening {settings.model}")
    options = LoadOptions(
        device=settings.device,
        dtype=settings.dtype,
        tokenizer=settings.tokenizer,
        stream=True,
        trust_remote_code=settings.trust_remote_code,
        allow_pickle=settings.allow_pickle,
    )
    model = open_model(settings.model, options)
    layers = private_layers(settings.private, settings.plan, model.summary)
    cut = cut_of(layers)
    manifest = Manifest(
        kind="public",
        # The folders above a model are the owner's own business.
        model=replace(model.summary, name=model.source.repository or model.source.folder.resolve().name),
        config_sha256=checksum(model.source.folder / "config.json"),
        private_layers=layers,
    )
    public, private = _written_before(out, "public", manifest), _written_before(out, "private", manifest)
    progress.note("Checking the halves against the whole model")
    difference = check_cut(model.weights, cut)
    sides = _sides(model, cut)

    def write(folder: Path, kind: Kind, names: Sequence[str]) -> TensorFiles:
        shards = writing.plan_shards(model.weights.files, names, settings.shard_mib * 2**20)
        paths = [folder / name for name in writing.shard_names(kind, len(shards))]
        with progress.bar(f"Writing the {kind} bundle", len(names)) as advance:
            for shard, path in zip(shards, paths, strict=True):
                writing.copy_tensors(model.weights.files, shard, path, advance)
        save_companions(model, folder)
        return TensorFiles(paths)

    if private is None:
        with writing.appearing_whole(out / "private", mode=0o700) as folder:
            secret: str | None = write(folder, "private", sides.private).digest()
            write_manifest(folder, replace(manifest, kind="private", secret=secret), writing.files_in(folder), None)
    else:
        secret = private.manifest.secret
    if public is None:
        with writing.appearing_whole(out / "public") as folder:
            refuse_leaks(write(folder, "public", sides.public), model.weights.files, sides.guarded)
            listed = writing.files_in(folder)
            write_card(folder, manifest)
            write_manifest(folder, manifest, listed, secret)
    return SplitResult(
        command=settings.command("split"),
        versions=Versions.installed(),
        not_tried=("copiers: split does not measure whether these layers protect the model; `holdback verify` does",),
        settings=settings,
        model=model.summary,
        private_layers=layers,
        public=writing.describe(out / "public"),
        private=writing.describe(out / "private"),
        logit_difference=difference,
    )


def _sides(model: Model, cut: int) -> _Sides:
    """Public is only what the architecture places in the shell or past the cut. Anything unknown stays private."""
    architecture = model.architecture
    expected = architecture.outline.state_dict()
    parameters = {name for name, _ in architecture.outline.named_parameters(remove_duplicate=False)}
    sides = _Sides([], [], [])
    for on_disk, name in names_in_memory(architecture.outline, model.weights.files.names).items():
        if name not in expected:
            sides.private.append(on_disk)
            continue
        layer = architecture.layer_of(name)
        if layer is None or layer >= cut:
            sides.public.append(on_disk)
        if layer is None or layer < cut:
            sides.private.append(on_disk)
        if layer is not None and layer < cut and name in parameters:
            sides.guarded.append(on_disk)
    return sides


def _written_before(out: Path, kind: Kind, manifest: Manifest) -> Bundle | None:
    """A half of this very split is kept, so that a run which was killed can go on."""
    path = out / kind
    if (path / MANIFEST_FILE).is_file():
        found = read_manifest(path / MANIFEST_FILE)
        if (found.kind, found.split_id, found.tuned) == (kind, manifest.split_id, False):
            return open_bundle(str(path), kind)
    writing.refuse_to_overwrite(path)
    return None
