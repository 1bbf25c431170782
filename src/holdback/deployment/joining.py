"""`join`: the two bundles back into the original checkpoint."""

import json

from holdback.deployment.bundles import writing
from holdback.deployment.bundles.opening import open_bundle
from holdback.errors import InputError
from holdback.model.tensors import TensorFiles
from holdback.results.common import Versions
from holdback.results.deployment import JoinResult
from holdback.run.files import write_text
from holdback.run.run import Run
from holdback.settings.split import JoinSettings


def join_bundles(settings: JoinSettings, run: Run) -> JoinResult:
    out, progress = run.folder("join"), run.progress
    writing.refuse_to_overwrite(target := out / "model")
    progress.note("Checking the bundles")
    public, private = open_bundle(settings.public, "public"), open_bundle(settings.private, "private")
    public.require_same_split(private)
    if public.manifest.tuned:
        raise InputError(
            f"{settings.public} was tuned, so it cannot give back the original",
            "Give the public bundle that `split` wrote.",
        )
    ours, theirs = private.tensors, public.tensors
    shards = [
        (source, shard)
        for source, names in ((ours, ours.names), (theirs, sorted({*theirs.names} - {*ours.names})))
        for shard in writing.plan_shards(source, names, settings.shard_mib * 2**20)
    ]
    files = writing.shard_names("model", len(shards))
    homes = {name: file for (_, shard), file in zip(shards, files, strict=True) for name in shard}
    with writing.appearing_whole(target, mode=0o700) as folder:
        with progress.bar("Writing the model", len(homes)) as advance:
            for (source, shard), file in zip(shards, files, strict=True):
                writing.copy_tensors(source, shard, folder / file, advance)
        if TensorFiles([folder / file for file in files]).digest() != private.manifest.model.fingerprint:
            raise InputError(
                f"The tensors of {settings.public} and {settings.private} are not those of the model that was split",
                "Give the two bundles as `split` wrote them.",
            )
        writing.copy_files(private.source.folder, private.companions, folder)
        index = {"metadata": {"total_size": writing.describe(folder).bytes}, "weight_map": homes}
        write_text(folder / "model.safetensors.index.json", json.dumps(index, indent=2))
    return JoinResult(
        command=settings.command("join"),
        versions=Versions.installed(),
        not_tried=(),
        settings=settings,
        model=private.manifest.model,
        private_layers=private.manifest.private_layers,
        joined=writing.describe(target),
    )
