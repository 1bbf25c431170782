"""From the flags of `serve` to an ASGI app. What can be refused cheaply is refused before weights are loaded."""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from holdback.core.errors import InputError, first_line
from holdback.core.option_groups import LoadOptions
from holdback.core.progress import Progress
from holdback.data import load_corpus
from holdback.guarding.asgi import App
from holdback.guarding.auth import AuthMiddleware
from holdback.guarding.keys import ANYONE, Keys
from holdback.guarding.marking import Marker
from holdback.guarding.middleware import GuardMiddleware
from holdback.guarding.monitoring import MonitorMiddleware
from holdback.guarding.options import GuardPolicy
from holdback.guarding.text_mark import TextMark
from holdback.guarding.usage import Usage
from holdback.model.added_lora import read_added_lora
from holdback.model.architecture import Architecture
from holdback.model.opening import open_model
from holdback.model.source import Source
from holdback.model.stitching import PartCache, StitchedModel, assemble
from holdback.model.weights import Weights
from holdback.ship.bundles import Bundle, Kind, is_bundle, open_bundle, public_name
from holdback.ship.halves.caches import reread_after_dropped_cache
from holdback.ship.halves.loading import JoinedWeights, load_private, read_defaults
from holdback.ship.serve import whole, wire
from holdback.ship.serve.adapters import AdmittedAdapters
from holdback.ship.serve.generation import TextGenerator
from holdback.ship.serve.options import ServeOptions
from holdback.ship.serve.preflight import preflight
from holdback.ship.serve.routing import PacedRefusals
from holdback.ship.serve.states import Conversations, Mark, StateService, states_app
from holdback.ship.serve.wire import Limits
from holdback.trace.marks import patterns

_JSON_BYTES_PER_TOKEN = 32
_LARGEST_TEMPLATE_BYTES = 2**20


@dataclass(frozen=True)
class _Server:
    app: App
    routes: tuple[str, ...]
    body_bytes: int
    gauges: dict[str, tuple[str, Callable[[], float]]] = field(default_factory=dict)


@dataclass(frozen=True)
class _WholeModel:
    """What answers are served from. No weights are in memory yet."""

    name: str
    weights: Weights
    tokenizer: Any
    defaults: Source
    """Where its generation_config.json is."""
    adapters: dict[str, Path]
    fingerprint: Callable[[], str]
    """It may read all the weights."""


@contextlib.contextmanager
def serving(options: ServeOptions, progress: Progress) -> Iterator[App]:
    keys = Keys(Path(options.keys).expanduser()) if options.keys else None
    with contextlib.closing(Usage(options.usage_path)) as usage, _server(options, keys, usage, progress) as server:
        log = Progress(shown=True).note if options.log_requests else progress.note
        admitted = PacedRefusals(AuthMiddleware(server.app, keys, usage, server.body_bytes))
        yield MonitorMiddleware(admitted, server.routes, gauges=server.gauges, log=log, log_all=options.log_requests)


def _server(
    options: ServeOptions, keys: Keys | None, usage: Usage, progress: Progress
) -> contextlib.AbstractContextManager[_Server]:
    if not is_bundle(options.private, "private"):
        options.check_for_model()
        return _answers(options, lambda: _from_model(options, progress), keys, usage, progress)
    options.check_for_bundle()
    private = open_bundle(options.private, "private")
    if options.whole:
        return _answers(options, lambda: _from_halves(options, private, keys), keys, usage, progress)
    return _split(options, private, keys, usage, progress)


@contextlib.contextmanager
def _split(
    options: ServeOptions, private: Bundle, keys: Keys | None, usage: Usage, progress: Progress
) -> Iterator[_Server]:
    checked = preflight(options, private.manifest, keys.tokens_allowed if keys else None)
    for line in checked.notes:
        progress.note(line)
    if checked.warning and progress.shown:
        progress.note(f"Warning: {checked.warning}")
    elif checked.warning:
        warnings.warn(checked.warning, stacklevel=1)
    mark_of = _marks(options, private, progress) if keys and options.mark else None
    half = load_private(private, options.loading)
    if not half.batches:
        progress.note("Requests are not batched: these layers would give other states beside another request.")
    limits = _limits(options, half.architecture)
    conversations = Conversations(options.cache_mib * 2**20, options.expiry)
    with contextlib.closing(StateService(half, conversations, usage, mark_of)) as service:
        yield _Server(
            states_app(service, private.manifest.split_id, limits),
            (wire.STATES_ROUTE, wire.ABOUT_ROUTE),
            limits.body_bytes,
            {"cache_bytes": ("Memory that conversations' caches hold.", lambda: conversations.nbytes)},
        )


def _marks(options: ServeOptions, private: Bundle, progress: Progress) -> Callable[[str], Mark]:
    """The strength is measured on the whole model, a layer at a time."""
    secret, loading = patterns.Secret.from_environment(options.keys), options.loading
    weights = _joined(private, _public_half(options, private), loading)
    progress.note("Measuring how strong the mark may be")
    length = min(128, weights.architecture.context_length or 128)
    tokenizer, limit = private.tokenizer(loading), patterns.CALIBRATION_TOKENS
    rows = [
        each.ids for each in load_corpus([], tokenizer, rows=999, max_tokens=length, seed=0, token_limit=limit).examples
    ]
    found = patterns.calibrate_boundary(weights, PartCache(0), weights.cut - 1, rows, options.mark_kl)
    progress.note(f"Each key's hidden states carry its mark, which costs a KL of {found.divergence:.2g} nats a token.")
    features = patterns.token_features(secret, weights.shell().get_input_embeddings().weight)

    # Drawn at first use, since a key may be added while the server runs.
    @functools.cache
    def mark_of(name: str) -> Mark:
        return patterns.BoundaryMark(patterns.Pattern(secret, name), features, found.strength)

    return mark_of


@contextlib.contextmanager
def _answers(
    options: ServeOptions, open_whole: Callable[[], _WholeModel], keys: Keys | None, usage: Usage, progress: Progress
) -> Iterator[_Server]:
    options.check_for_answers()
    policy = GuardPolicy(top_logprobs=options.top_logprobs, max_choices=options.max_batch)
    marker = Marker.read(options.mark, options.keys) if isinstance(options.mark, str) else None
    model = open_whole()
    if marker:
        _require_same_tokens(marker.mark, model)
        progress.note("Each key's answers carry its mark, and no log-probabilities are given.")
    if options.chat_template is not None:
        _set_chat_template(model.tokenizer, Path(options.chat_template).expanduser())
    network = assemble(StitchedModel.whole(model.weights)).to(model.weights.architecture.device)
    read_defaults(network, model.defaults)
    reread_after_dropped_cache(network)
    architecture = model.weights.architecture
    limits = _limits(options, architecture)
    named = {
        name: read_added_lora(folder, architecture, follow_links=True).to(architecture.device)
        for name, folder in model.adapters.items()
    }
    admitted = AdmittedAdapters(keys, architecture, model.fingerprint()) if keys else None
    if admitted:
        admitted.load_all()
    generator = TextGenerator(network, model.tokenizer)
    service = whole.WholeService(model.name, generator, named, admitted, limits, usage)
    with contextlib.closing(service):
        progress.note(f"Serving the answers of {', '.join(service.models_for(ANYONE))}. No hidden state is given out.")
        if keys is None:
            progress.note("Without --keys there is no quota, and only this machine is answered.")
        body_bytes = 2**16 + _JSON_BYTES_PER_TOKEN * limits.max_batch_tokens
        yield _Server(GuardMiddleware(whole.whole_app(service), policy, marker=marker), whole.ROUTES, body_bytes)


def _require_same_tokens(mark: TextMark, model: _WholeModel) -> None:
    """Tokenizers differ on the space before a text's first token."""
    size = min(len(model.tokenizer), model.weights.architecture.vocabulary_size)
    for token in mark.tokens:
        if token.id >= size or model.tokenizer.decode([token.id]).strip() != token.text.strip():
            raise InputError(
                f"{model.name} has another tokenizer than {mark.model}, for which the mark was made",
                "Run `holdback mark --text` on the model that you serve.",
            )


def _from_model(options: ServeOptions, progress: Progress) -> _WholeModel:
    """An adapter is merged into its base, so no request can reach the one without the other."""
    progress.note(f"Opening {options.private}")
    model = open_model(options.private, replace(options.loading, stream=True, fallback_base=options.base))
    for note in model.notes:
        progress.note(note)
    has_defaults = (model.source.folder / "generation_config.json").is_file()
    defaults = model.source if has_defaults else model.weights_source
    return _WholeModel(
        public_name(model.source), model.weights, model.tokenizer, defaults, {}, model.weights.files.digest
    )


def _from_halves(options: ServeOptions, private: Bundle, keys: Keys | None) -> _WholeModel:
    public = _public_half(options, private)
    adapters = _adapter_folders(options, public, private, keys)
    weights = _joined(private, public, options.loading)
    tokenizer = private.tokenizer(options.loading)
    original = private.manifest.model
    fingerprint = public.manifest.tuning_id or original.fingerprint
    return _WholeModel(original.name, weights, tokenizer, private.source, adapters, lambda: fingerprint)


def _public_half(options: ServeOptions, private: Bundle) -> Bundle:
    beside = private.source.folder.resolve().parent / "public"
    if options.public is None and not beside.exists():
        raise InputError(f"The public bundle is needed too, and is not at {beside}", "Name it with --public.")
    return _owners_own(options.public or str(beside), "public", private)


def _joined(private: Bundle, public: Bundle, options: LoadOptions) -> JoinedWeights:
    return JoinedWeights(private.weights(options), public.weights(options), private.manifest.cut)


def _set_chat_template(tokenizer: Any, path: Path) -> None:
    fix = "Give --chat-template a Jinja file in UTF-8, such as a chat model's chat_template.jinja."
    if not path.is_file() or path.stat().st_size > _LARGEST_TEMPLATE_BYTES:
        raise InputError(f"There is no chat template of at most 1 MiB at {path}", fix)
    probe = "holdback-probe"
    try:
        tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
        text = tokenizer.apply_chat_template([{"role": "user", "content": probe}], tokenize=False)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(f"The chat template {path} cannot be used ({first_line(error, 120)})", fix) from error
    if probe not in text:
        raise InputError(f"The chat template {path} leaves out the user's message", fix)


def _adapter_folders(options: ServeOptions, public: Bundle, private: Bundle, keys: Keys | None) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for given in options.adapter:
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
            f'Add adapters = ["{min(unreachable)}"] to its customer in {options.keys}.',
        )
    return folders


def _owners_own(name: str, kind: Kind, private: Bundle) -> Bundle:
    bundle = open_bundle(name, kind)
    bundle.require_same_split(private)
    if not bundle.is_sealed_by(private):
        raise InputError(
            f"{name} was not made with this private bundle, and others' weights could be built to show the hidden "
            "states in the output",
            "Tune it yourself with `holdback tune --private-bundle`, or admit an adapter with `holdback customer add`.",
        )
    return bundle


def _limits(options: ServeOptions, architecture: Architecture) -> Limits:
    return Limits(
        vocabulary_size=architecture.vocabulary_size,
        max_batch=options.max_batch,
        max_length=min(options.max_length, architecture.context_length or options.max_length),
        max_batch_tokens=options.max_batch_tokens,
    )
