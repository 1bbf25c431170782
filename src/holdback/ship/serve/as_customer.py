"""A split as its customer has it, for `check` to test."""

import torch

from holdback.decide.release.visits import PublicHalf
from holdback.model.batches import Row
from holdback.ship.bundles import open_bundle
from holdback.ship.halves.caches import transcribe
from holdback.ship.serve.client import SplitClient


def open_public_half(folder: str, url: str, key: str) -> PublicHalf:
    bundle = open_bundle(folder, "public")
    manifest = bundle.manifest
    client = SplitClient(url, manifest.split_id, key, wait=0)

    def states_of(row: Row) -> torch.Tensor:
        return client(transcribe(torch.tensor([row])), len(row), None)[0]

    return PublicHalf(
        fingerprint=None if manifest.tuned else manifest.model.fingerprint,
        private_layers=manifest.private_layers,
        files=tuple(bundle.source.folder / file.name for file in manifest.files),
        states_of=states_of,
    )
