"""Keeping each adapter to the keys that list it, however a server lets a request name one.

vLLM takes it as `model`, SGLang as `model: "base:name"` or `lora_path`, and Ollama as a model of its own, under many
spellings. llama.cpp takes numbers in `lora`, and applies all that it has loaded to a request without any.
"""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from holdback.guarding.asgi import Json, Refusal, bad_field
from holdback.guarding.replies import UpstreamError
from holdback.guarding.requests import Admitted
from holdback.guarding.routes import MODELS
from holdback.guarding.upstream import Listing, LoadedAdapter

_LISTS_ALL = ("vllm", "sglang")
"""Servers whose list has every name that they answer to. They may load an adapter on being asked for another."""


def no_such_model(field: str = "model") -> Refusal:
    """Another key's adapter gets the same answer as one that does not exist."""
    return Refusal(404, "model_not_found", f"This key has no such model. See {MODELS}.", field)


class AdapterAccess:
    """What one key may use of a server.

    `assigned` is its own adapters, and all that others have or ever had. `lost` is those that only this key once had.
    """

    def __init__(
        self, own: Collection[str], assigned: Collection[str], lost: Collection[str], listing: Listing
    ) -> None:
        self._own, self._assigned, self._listing = own, assigned, listing
        listed = {model["id"] for model in listing.models if model.get("parent")}
        # The owner may only have changed the spelling of a name.
        taken_away = {name for name in lost if _words(name) not in map(_words, own)}
        self._foreign = {*assigned, *listed, *taken_away} - set(own)

    @property
    def may_apply_adapters_unasked(self) -> bool:
        return not self._listing.is_from(*_LISTS_ALL)

    def may_use(self, model: str) -> bool:
        if model in self._own:
            return True
        if model in self._foreign:
            return False
        bases = [each["id"] for each in self._listing.models if "parent" in each and not each["parent"]]
        if model in bases or any(model == f"{base}:{name}" for base in bases for name in self._own):
            return True
        if self._listing.is_from(*_LISTS_ALL):
            return any(each["id"] == model for each in self._listing.models)
        words = _words(model)
        if any(words == _words(name) for name in self._foreign):
            return False
        if any(words == _words(name) for name in self._own):
            return True
        return not any(_contains(words, _words(name)) for name in self._foreign)

    def check(self, request: Admitted) -> None:
        for field in ("model", "name"):
            if request.body.get(field) and not self.may_use(str(request.body[field])):
                raise no_such_model(field)
        for field in ("lora_path", "adapter_id"):
            name = request.body.get(field)
            if name and not (isinstance(name, str) and name in self._own):
                raise no_such_model(field)

    def bind(self, request: Admitted, loaded: list[LoadedAdapter] | None) -> None:
        """Names the scale of each of llama.cpp's adapters, so that none applies by default."""
        if loaded is None and self._listing.is_from("llamacpp"):
            raise Refusal(502, "unreadable_reply", "The server behind the guard does not say which adapters it has.")
        if loaded is None:
            return
        scales = self._scales(request, loaded)
        if not loaded:
            return
        # llama.cpp drops `lora` and `cache_prompt` on these routes, and applies every adapter.
        if request.route.embeds:
            message = "The server cannot choose an adapter for an embedding. Ask its owner for a server without any."
            raise Refusal(403, "adapter_not_selectable", message)
        if request.route.api == "messages":
            message = "The server cannot choose an adapter on this route. Use /v1/chat/completions."
            raise Refusal(403, "adapter_not_selectable", message)
        request.body["lora"] = [{"id": number, "scale": scale} for number, scale in scales.items()]
        # llama.cpp's cache of prompts does not record which adapter made an entry.
        request.body["cache_prompt"] = False

    def _scales(self, request: Admitted, loaded: list[LoadedAdapter]) -> dict[int, float]:
        scales = {adapter.id: 0.0 for adapter in loaded}
        own = [adapter for adapter in loaded if self._name_of(adapter)]
        model = request.body.get("model")
        if "lora" in request.body:
            for number, scale in _asked_scales(request.body["lora"]).items():
                if scale and number not in [adapter.id for adapter in own]:
                    raise no_such_model("lora")
                if scale:
                    scales[number] = scale
        elif model in self._own and not any(each["id"] == model for each in self._listing.models):
            named = [adapter for adapter in own if self._name_of(adapter) == model]
            if not named:
                raise no_such_model()
            scales |= {adapter.id: adapter.scale or 1.0 for adapter in named}
        else:
            scales |= {adapter.id: adapter.scale for adapter in own}
        return scales

    def _name_of(self, adapter: LoadedAdapter) -> str | None:
        """This key's name for it, or None if it is not this key's. The closest name that any key lists decides."""
        path = PurePosixPath(adapter.path.replace("\\", "/"))
        for name in (adapter.path, path.name, path.stem, path.parent.name):
            if name in self._assigned:
                return name if name in self._own else None
        return None

    def shown(self, models: list[Json], loaded: list[LoadedAdapter] | None = None) -> list[Json]:
        """A list of models without other keys' adapters. llama.cpp lists none, so this key's own are added."""
        kept = []
        for model in models:
            names = [model[field] for field in ("id", "name", "model") if model.get(field)]
            if all(self.may_use(str(name)) for name in names):
                hides_parent = model.get("parent") and not self.may_use(str(model["parent"]))
                kept.append(model | {"parent": None} if hides_parent else model)
        own = dict.fromkeys(filter(None, map(self._name_of, loaded or [])))
        if not kept:
            return kept
        listed = [model.get("id") for model in kept]
        return kept + [kept[0] | {"id": name, "parent": listed[0]} for name in own if name not in listed]

    def concealed(self, refusal: Refusal) -> Refusal:
        """A server's error may list its adapters, or show by its wording that a name is not one of them."""
        if not isinstance(refusal, UpstreamError):
            return refusal
        if refusal.status == 404 and refusal.is_from_api:
            return no_such_model()
        if any(name in str(refusal) for name in self._foreign):
            return UpstreamError(refusal.status, None)
        return refusal


def _asked_scales(lora: Any) -> dict[int, float]:
    """A caller's own `lora`, which only --allow-field lets in."""
    if isinstance(lora, list) and all(
        isinstance(each, dict) and type(each.get("id")) is int and type(each.get("scale")) in (int, float)
        for each in lora
    ):
        return {each["id"]: each["scale"] for each in lora}
    raise bad_field("lora", "a list of objects, each with an id and a scale")


def _words(name: str) -> list[str]:
    """Ollama takes a name in any case, and with or without its registry, its namespace and the tag `latest`."""
    words = re.split(r"[\s:/\\@]+", name.casefold())
    return [word for word in words if word not in ("", "latest", "library", "registry.ollama.ai")]


def _contains(words: list[str], part: list[str]) -> bool:
    return bool(part) and any(words[start : start + len(part)] == part for start in range(len(words)))
