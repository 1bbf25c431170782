"""`join`: the two bundles back into the original checkpoint."""

import itertools

from holdback.deployment.bundles import describe, open_bundle, with_progress
from holdback.errors import InputError
from holdback.model import folders
from holdback.model.tensors import TensorFiles
from holdback.results.common import Versions
from holdback.results.deployment import JoinResult
from holdback.run.disk import require_room
from holdback.run.files import ignore_in_git
from holdback.run.run import Run
from holdback.settings.split import JoinSettings


def join_bundles(settings: JoinSettings, run: Run) -> JoinResult:
    out, progress = run.folder("join"), run.progress
    folders.refuse_to_overwrite(target := out / "model")
    progress.note("Checking the bundles")
    public, private = open_bundle(settings.public, "public"), open_bundle(settings.private, "private")
    public.require_same_split(private)
    if public.manifest.tuned:
        raise InputError(
            f"{settings.public} was tuned, so it cannot give back the original",
            "Give the public bundle that `split` wrote.",
        )
    ours, theirs = private.tensors, public.tensors
    later = sorted({*theirs.names} - {*ours.names})
    require_room(out, sum(ours[name].nbytes for name in ours.names) + sum(theirs[name].nbytes for name in later))
    with folders.appearing_whole(target, mode=0o700) as folder:
        ignore_in_git(folder)
        tensors = itertools.chain(folders.stream(ours), folders.stream(theirs, later))
        shown = with_progress(tensors, len(ours.names) + len(later), "Writing the model", progress)
        shards = folders.write_shards(shown, folder, settings.shard_mib * 2**20)
        if TensorFiles(shards).digest() != private.manifest.model.fingerprint:
            raise InputError(
                f"The tensors of {settings.public} and {settings.private} are not those of the model that was split",
                "Give the two bundles as `split` wrote them.",
            )
        private.copy_auxiliary_files(folder)
        folders.write_index(folder, shards)
    return JoinResult(
        command=settings.command("join"),
        versions=Versions.installed(),
        not_tried=(),
        settings=settings,
        model=private.manifest.model,
        private_layers=private.manifest.private_layers,
        joined=describe(target),
    )
