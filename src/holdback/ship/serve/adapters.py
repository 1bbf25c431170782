"""Each customer's admitted adapter, as the file of keys has it at the time of a request."""

import logging
import threading

from holdback.core.errors import InputError
from holdback.guarding.asgi import Refusal
from holdback.guarding.keys import Customer, Keys, SealedAdapter
from holdback.guarding.sealed import sealed_folder
from holdback.model.added_lora import AddedLora, read_added_lora
from holdback.model.architecture import Architecture


class AdmittedAdapters:
    """`fingerprint` is that of the weights that are served. An adapter that was admitted for others is not run."""

    def __init__(self, keys: Keys, architecture: Architecture, fingerprint: str) -> None:
        self._keys, self._architecture, self._fingerprint = keys, architecture, fingerprint
        self._loaded: dict[SealedAdapter, AddedLora] = {}
        self._reported: set[SealedAdapter] = set()
        self._loading = threading.Lock()

    def load_all(self) -> None:
        """So that the owner learns of a broken one at the start. The other keys are served all the same."""
        for customer in self._keys.customers:
            if customer.adapter is not None:
                self._load(customer, customer.adapter)

    def of(self, customer: Customer) -> AddedLora | None:
        """It may read files. A key whose adapter cannot be run is refused, and never answered without it."""
        if customer.adapter is None:
            return None
        lora = self._loaded.get(customer.adapter) or self._load(customer, customer.adapter)
        if lora is None:
            raise Refusal(503, "adapter_unavailable", "This key's adapter cannot be loaded. Tell the server's owner.")
        return lora

    def _load(self, customer: Customer, record: SealedAdapter) -> AddedLora | None:
        with self._loading:
            try:
                folder = sealed_folder(self._keys, customer, self._fingerprint)
                lora = read_added_lora(folder, self._architecture).to(self._architecture.device)
            except InputError as error:
                if record not in self._reported:
                    self._reported.add(record)
                    logging.getLogger("holdback").error("%s. Its key gets 503. %s", error.cause, error.fix)
                return None
            self._reported.discard(record)
            in_use = {each.adapter for each in self._keys.customers}
            self._loaded = {old: kept for old, kept in self._loaded.items() if old in in_use} | {record: lora}
            return lora
