"""What a server says of itself: its kind, its models, and their sizes."""

import json
from dataclasses import dataclass
from typing import Any

from holdback.errors import InputError
from holdback.servers.client import Client, Request
from holdback.servers.dialects import DIALECTS
from holdback.servers.dialects.base import Dialect
from holdback.servers.failures import Refused, Unanswered
from holdback.servers.replies import read_json

_WIDTHS, _SIZES = ("n_embd", "hidden_size", "embedding_length", "d_model"), ("n_vocab", "vocab_size")
_OTHER_PARTS = ("vision", "audio", "clip", "projector")
_LARGEST = 2**24


@dataclass
class Metadata:
    dialect: Dialect | None = None
    model: str | None = None
    width: int | None = None
    width_request: Request | None = None
    vocabulary: int | None = None


def read_metadata(client: Client, model: str | None) -> Metadata:
    found, address = Metadata(model=model), client.address
    request = Request(f"{address.api}/models")
    listed = _page(client, request, found).get("data")
    models = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    if entry := _choose(models, model):
        found.model = model or entry["id"]
        found.dialect = next((each for each in DIALECTS if each.owner and each.owner == entry.get("owned_by")), None)
        _read_sizes(entry, request, found)
    for dialect in DIALECTS:
        if dialect.page:
            path, key = dialect.page
            page = _page(client, request := Request(address.root + path), found)
            if key in page:
                found.dialect = found.dialect or dialect
                if details := found.model and dialect.details(address, found.model):
                    page = _page(client, request := details, found)
            _read_sizes(page, request, found)
    return found


def _choose(models: list[dict[str, Any]], wanted: str | None) -> dict[str, Any] | None:
    named = {entry["id"]: entry for entry in models if isinstance(entry.get("id"), str)}
    if wanted in named:
        return named[wanted]
    if len(named) > 1 and wanted is None:
        names = ", ".join(name[:60] for name in list(named)[:8])
        raise InputError(f"The server has {len(named)} models ({names})", "Name one with --served-model.")
    # A server with one model may answer to any name.
    return next(iter(named.values())) if len(named) == 1 else None


def _page(client: Client, request: Request, found: Metadata) -> dict[str, Any]:
    try:
        page = read_json(client.answer(request))
    except Refused as refusal:
        known = (each for each in DIALECTS if each.refusal and each.refusal in refusal.body)
        found.dialect = next(known, found.dialect)
        return {}
    except Unanswered:
        return {}
    return page if isinstance(page, dict) else {}


def _read_sizes(page: dict[str, Any], request: Request, found: Metadata) -> None:
    numbers: dict[str, int] = {}

    def note(pairs: list[tuple[str, Any]]) -> None:
        for key, value in pairs:
            if type(value) is int and 0 < value < _LARGEST and not any(part in key for part in _OTHER_PARTS):
                numbers.setdefault(key.rpartition(".")[2], value)

    json.loads(json.dumps(page), object_pairs_hook=note)
    if found.width is None and (width := next((numbers[key] for key in _WIDTHS if key in numbers), None)):
        found.width, found.width_request = width, request
    found.vocabulary = found.vocabulary or next((numbers[key] for key in _SIZES if key in numbers), None)
