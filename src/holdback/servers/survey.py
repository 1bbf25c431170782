"""Every probe, on every route of a server."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from holdback.results.server_audit import BiasEffect
from holdback.run.progress import Progress
from holdback.servers import steering_probes, value_probes
from holdback.servers.caller import Caller
from holdback.servers.dialects import LLAMA_CPP, Dialect
from holdback.servers.doors import Door, shut
from holdback.servers.failures import Refused, Unanswered
from holdback.servers.listings import LONG_STEPS, MODEST_STEPS, Listing
from holdback.servers.metadata import Metadata, read_metadata
from holdback.servers.noise import Noise, measure_noise
from holdback.servers.readers import Reader
from holdback.servers.routes import Route, check_still_answers, known_routes, open_route
from holdback.servers.server import Server
from holdback.settings.common import ConnectionSettings

_ENTRIES_WORTH_A_REQUEST = 2000
_USUAL_COLUMNS, _WIDE_BATCH = 900, 64


@dataclass
class RouteSurvey:
    caller: Caller
    doors: dict[str, Door] = field(default_factory=dict)
    lists: dict[str, Listing] = field(default_factory=dict)
    noise: Noise = field(default_factory=Noise)
    follows_temperature: bool = False
    bias: BiasEffect | None = None
    bias_limit: float | None = None
    obeyed: list[str] = field(default_factory=list)
    """Constraints that work here, even though no value comes with them."""

    @property
    def main(self) -> Listing | None:
        """The way to the longest list of the model's own values."""
        plain = (listing for listing in self.lists.values() if not listing.post_sampling)
        return max(plain, key=lambda listing: listing.cap, default=None)

    def probe(self, number: int, *, others_open: bool) -> None:
        caller, dialect = self.caller, self.caller.dialect
        self._probe_list("top_k", lambda: self._plain_listing(dialect.top_field, dialect))
        if dialect.llama_fields and dialect is not LLAMA_CPP:
            self._probe_list("n_probs", lambda: self._plain_listing("n_probs", LLAMA_CPP))
        if main := self.main:
            with self._unless_unanswered("top_k"):
                self.noise = measure_noise(main, -1000 * (number + 1))
            with self._unless_unanswered("sampled_token"):
                self._add(value_probes.probe_sampled_token(main))
        if dialect.llama_fields:
            through = main or Listing(caller, "n_probs", LLAMA_CPP.top)
            self._probe_list("post_sampling_probs", lambda: value_probes.post_sampling_listing(through))
        if dialect.chosen_field:
            with self._unless_unanswered(dialect.chosen_field):
                self._add(value_probes.probe_chosen_ids(caller, dialect.chosen_field, main))
        if dialect.echoes:
            with self._unless_unanswered("prompt_logprobs"):
                self._add(value_probes.probe_echo(caller))
        self._probe_steering(others_open)
        check_still_answers(caller)

    def finish_lists(self, *, lengthen: bool) -> None:
        for channel, listing in self.lists.items():
            if self.doors[channel].open:
                try:
                    if lengthen:
                        listing.lengthen(LONG_STEPS)
                    listing.check_whole()
                except (Refused, Unanswered):
                    check_still_answers(self.caller)
                finally:
                    self._add(value_probes.list_door(channel, listing))

    def _probe_steering(self, others_open: bool) -> None:
        caller, dialect = self.caller, self.caller.dialect
        listings = [listing for listing in (self.main, self.lists.get("post_sampling_probs")) if listing]
        if dialect.takes_bias:
            with self._unless_unanswered(*steering_probes.BIAS_CHANNELS):
                search = not (others_open or any(door.reader and not door.listing for door in self.doors.values()))
                outcome = steering_probes.probe_bias(caller, listings, self.noise.step, search=search)
                self.bias, self.bias_limit = outcome.effect, outcome.limit
                self._add(*outcome.doors)
        for channel, steerings in itertools.groupby(dialect.constraints, lambda steering: steering.channel):
            with self._unless_unanswered(channel):
                door, obeyed = steering_probes.probe_constraint(caller, channel, list(steerings), listings)
                self._add(door)
                if obeyed and not door.open:
                    self.obeyed.append(channel)

    def _plain_listing(self, name: str, dialect: Dialect) -> Listing | None:
        listing = Listing(self.caller, name, dialect.top)
        if not listing.begin():
            return None
        self.follows_temperature |= listing.choose_temperature()
        return listing

    def _probe_list(self, channel: str, begin: Callable[[], Listing | None]) -> None:
        with self._unless_unanswered(channel):
            if (listing := begin()) is None:
                self._add(shut(self.caller, channel, "it gives no values"))
                return
            self.lists[channel] = listing
            try:
                listing.lengthen(MODEST_STEPS)
            finally:
                self._add(value_probes.list_door(channel, listing))

    def _add(self, *doors: Door) -> None:
        self.doors |= {door.channel: door for door in doors}

    @contextmanager
    def _unless_unanswered(self, *channels: str) -> Iterator[None]:
        try:
            yield
        except (Refused, Unanswered) as error:
            for channel in channels:
                if not (channel in self.doors and self.doors[channel].open):
                    self._add(Door(channel, self.caller.route, None, f"not answered: {error}"))


@dataclass
class Survey:
    """Filled in as the probes go, so that what was found outlasts a `Stopped`."""

    server: Server
    metadata: Metadata = field(default_factory=Metadata)
    routes: list[RouteSurvey] = field(default_factory=list)
    unanswered: list[Door] = field(default_factory=list)
    spare: list[Route] = field(default_factory=list)
    """The routes that are left for `run_spare`."""

    @property
    def doors(self) -> list[Door]:
        return [*(door for route in self.routes for door in route.doors.values()), *self.unanswered]

    @property
    def _choosers(self) -> list[Reader]:
        """The readers of chosen tokens, as against whatever a list holds."""
        return [door.reader for door in self.doors if door.reader and not door.listing]

    def run(self, settings: ConnectionSettings, progress: Progress, *, first_only: bool = False) -> None:
        """`first_only` ends the probes once there is a cheap way to whole vectors."""
        server = self.server
        self.metadata = read_metadata(server.client, settings.served_model)
        server.model, server.vocabulary.stated_size = self.metadata.model, self.metadata.vocabulary
        known = known_routes(server.client.address, self.metadata.kind)
        routes = [route for route in known if not settings.route or route.path in settings.route]
        self._probe([route for route in routes if not route.spare], progress, first_only)
        self.spare = [route for route in routes if route.spare]

    def run_spare(self, progress: Progress) -> None:
        routes, self.spare = self.spare, []
        self._probe(routes, progress, first_only=False)

    def _probe(self, routes: list[Route], progress: Progress, first_only: bool) -> None:
        done, enough = len(self.routes), False
        for route in routes:
            try:
                caller = open_route(self.server, route)
            except Unanswered as error:
                self.unanswered.append(Door("top_k", route.name, None, f"not answered: {error}"))
                continue
            if caller:
                progress.note(f"Probing {route.name}")
                self.routes.append(found := RouteSurvey(caller))
                found.probe(len(self.routes), others_open=bool(self._choosers))
            if enough := first_only and any(reader.batch >= _WIDE_BATCH for reader in self._choosers):
                break
        # Long lists come last, as they are the likeliest to trouble a server.
        for found in self.routes[done:]:
            found.finish_lists(lengthen=not enough)
        if self.routes:
            check_still_answers(self.routes[0].caller)

    def noise_of(self, door: Door) -> Noise:
        return next(route.noise for route in self.routes if route.caller.route == door.route)

    def cheapest(self) -> Door | None:
        """The open channel that fills a table with the least work for the server."""
        columns = min(_USUAL_COLUMNS, self.server.vocabulary.least_size // 2)

        def work(reader: Reader) -> tuple[bool, float]:
            batches = -(-columns // reader.batch)
            entries = reader.entries(min(columns, reader.batch))
            return reader.is_patchy, batches * max(reader.REQUESTS, entries / _ENTRIES_WORTH_A_REQUEST)

        readable = [(work(door.reader), door) for door in self.doors if door.reader]
        return min(readable, key=lambda pair: pair[0])[1] if readable else None
