"""From the flags of `serve` to an ASGI app. What can be refused cheaply is refused before weights are loaded."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from holdback.deployment.bundles.auxiliary_files import read_defaults
from holdback.deployment.bundles.manifest import Kind
from holdback.deployment.bundles.opening import Bundle, open_bundle
from holdback.deployment.loading import load_private
from holdback.deployment.serve.answers import Writer
from holdback.deployment.serve.clearance import clear_to_serve
from holdback.deployment.serve.conversations import Conversations
from holdback.deployment.serve.gate import Gate, Worker
from holdback.deployment.serve.states import StateService, states_app
from holdback.deployment.serve.whole import WholeService, whole_app
from holdback.deployment.wire import Limits
from holdback.errors import InputError
from holdback.model.adapters import Adapters, require_peft
from holdback.model.architecture import Architecture
from holdback.model.assembly import assemble
from holdback.model.options import LoadOptions
from holdback.model.stitching import StitchedModel
from holdback.proxy.middleware import GuardMiddleware
from holdback.proxy.policy import GuardPolicy
from holdback.run.progress import Progress
from holdback.settings.serve import ServeSettings
from holdback.web.asgi import App
from holdback.web.keys import ANYONE, Keys
from holdback.web.usage import Usage

_JSON_BYTES_PER_TOKEN = 32


@contextlib.contextmanager
def serving(settings: ServeSettings, progress: Progress) -> Iterator[App]:
    keys = Keys(Path(settings.keys).expanduser()) if settings.keys else None
    usage_path = Path(settings.usage or f"{settings.keys}.usage").expanduser() if keys else None
    private = open_bundle(settings.private, "private")
    with contextlib.closing(Usage(usage_path)) as usage, contextlib.closing(Worker()) as worker:
        if settings.whole:
            yield _whole(settings, private, keys, usage, worker, progress)
        else:
            yield _split(settings, private, keys, usage, worker, progress)


def _split(
    settings: ServeSettings, private: Bundle, keys: Keys | None, usage: Usage, worker: Worker, progress: Progress
) -> App:
    for line in clear_to_serve(settings, private.manifest, keys.customers if keys else [ANYONE]):
        progress.note(line)
    half = load_private(private, _load_options(settings))
    limits = _limits(settings, half.architecture)
    conversations = Conversations(settings.cache_mib * 2**20, settings.expiry)
    service = StateService(half, private.manifest.split_id, limits, conversations, usage)
    return Gate(states_app(service, worker), keys, limits.body_bytes)


def _whole(
    settings: ServeSettings, private: Bundle, keys: Keys | None, usage: Usage, worker: Worker, progress: Progress
) -> App:
    policy, name = GuardPolicy(top_logprobs=settings.top_logprobs), private.manifest.model.name
    public = _owners_own(settings.public or str(private.source.folder.resolve().parent / "public"), "public", private)
    folders = _adapter_folders(settings, public, private, keys)
    options = _load_options(settings)
    ours = private.weights(options)
    stitched = StitchedModel.whole(ours).replacing(
        range(private.manifest.cut, ours.architecture.depth), public.weights(options)
    )
    network = assemble(stitched).to(ours.architecture.device)
    read_defaults(network, private.source)
    limits = _limits(settings, ours.architecture)
    writer = Writer(network, private.tokenizer(options), limits.max_length)
    service = WholeService(name, writer, Adapters(network, folders), limits, usage)
    progress.note(f"Serving {', '.join(service.models_for(ANYONE))}. No hidden state is given out.")
    body_bytes = 2**16 + _JSON_BYTES_PER_TOKEN * limits.max_batch_tokens
    return Gate(GuardMiddleware(whole_app(service, worker), policy), keys, body_bytes)


def _adapter_folders(settings: ServeSettings, public: Bundle, private: Bundle, keys: Keys | None) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for given in settings.adapter:
        require_peft("--adapter")
        name, _, folder = given.partition("=")
        if not re.fullmatch(r"[\w.:/-]{1,100}", name) or not folder:
            raise InputError(f"--adapter is {given[:80]!r}", "Write it as NAME=FOLDER, such as support=tuned/adapter.")
        if name in folders or name == private.manifest.model.name:
            raise InputError(f"Two models are named {name}", "Give each --adapter a name of its own.")
        adapter = _owners_own(folder, "adapter", private)
        if adapter.manifest.base != public.manifest.tuning_id:
            raise InputError(
                f"{folder} was trained on other public layers than those of {public.source.name}",
                "Give --public the bundle that it was tuned from.",
            )
        folders[name] = adapter.source.folder
    granted = {name for customer in keys.customers for name in customer.adapters or ()} if keys else set(folders)
    if unreachable := set(folders) - granted:
        raise InputError(
            f"No key may use the adapter {min(unreachable)}",
            f'Add adapters = ["{min(unreachable)}"] to its customer in {settings.keys}.',
        )
    return folders


def _owners_own(name: str, kind: Kind, private: Bundle) -> Bundle:
    bundle = open_bundle(name, kind)
    bundle.require_same_split(private)
    if not bundle.is_sealed_by(private):
        raise InputError(
            f"{name} was not made with this private bundle, and others' weights could be built to show the hidden "
            "states in the output",
            "Take the customer's data instead, and run `holdback tune --private-bundle` on it yourself.",
        )
    return bundle


def _load_options(settings: ServeSettings) -> LoadOptions:
    return LoadOptions(device=settings.device, dtype=settings.dtype, trust_remote_code=settings.trust_remote_code)


def _limits(settings: ServeSettings, architecture: Architecture) -> Limits:
    return Limits(
        vocabulary_size=architecture.vocabulary_size,
        max_batch=settings.max_batch,
        max_length=min(settings.max_length, architecture.context_length or settings.max_length),
        max_batch_tokens=settings.max_batch_tokens,
    )
