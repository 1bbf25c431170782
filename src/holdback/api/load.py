"""`holdback.load`."""

import math
import os
from typing import Any

from holdback.api.runs import PathLike
from holdback.errors import InputError


def load(
    public: PathLike,
    url: str,
    *,
    api_key: str | None = None,
    wait: float = 60.0,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> Any:
    """A transformers model whose public layers come from `public`, and whose private ones run on the server at `url`.

    `public` is a bundle's folder or hub name. `api_key` defaults to the variable `HOLDBACK_API_KEY`. If the server
    stops answering, a call tries again for `wait` seconds and then raises `RunError`.
    """
    if not isinstance(wait, int | float) or not 0 <= wait < math.inf:
        raise InputError(f"wait is {wait!r}", "Give a number of seconds, 0 or more.")
    from holdback.deployment.bundles import open_bundle
    from holdback.deployment.client import Client
    from holdback.deployment.loading import load_public
    from holdback.model.options import LoadOptions

    bundle = open_bundle(os.fspath(public), "public")
    client = Client(url, bundle.manifest.split_id, api_key, wait)
    client.about()
    options = LoadOptions(device=device, dtype=str(dtype).removeprefix("torch."), trust_remote_code=trust_remote_code)
    return load_public(bundle, bundle.weights(options), client)
