"""Every probe, on every route of a server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from holdback.auditing.result import BiasEffect
from holdback.auditing.server import (
    choice_probes,
    sampler_probe,
    steering_probes,
    surface_probes,
    truncation_probe,
    value_probes,
)
from holdback.auditing.server.channels import Channel, shut
from holdback.auditing.server.extractors import LogitExtractor
from holdback.auditing.server.session import Caller, Server, check_still_answers, open_route
from holdback.auditing.server.surface_probes import Capacity
from holdback.auditing.server.top_k import LONG_STEPS, MODEST_STEPS, Noise, TopKProbe, measure_noise
from holdback.core.option_groups import ServerOptions
from holdback.core.progress import Progress
from holdback.dialects.base import ListField, Route, Steering
from holdback.dialects.registry import known_routes, known_side_routes
from holdback.dialects.replies import Refused, Unanswered

_ENTRIES_WORTH_A_REQUEST = 2000
_USUAL_COLUMNS, _WIDE_BATCH = 900, 64


@dataclass
class RouteSurvey:
    caller: Caller
    channels: dict[str, Channel] = field(default_factory=dict)
    lists: dict[str, TopKProbe] = field(default_factory=dict)
    noise: Noise = field(default_factory=Noise)
    follows_temperature: bool = False
    bias: BiasEffect | None = None
    bias_limit: float | None = None
    obeyed: list[Steering] = field(default_factory=list)
    """Constraints that work here, with or without values."""
    capacity: Capacity = field(default_factory=Capacity)
    tokens: int | None = None
    """Those of an ordinary request."""

    @property
    def main(self) -> TopKProbe | None:
        """The way to the longest list of the model's own values."""
        plain = (top_k for top_k in self.lists.values() if not top_k.post_sampling)
        return max(plain, key=lambda top_k: top_k.cap, default=None)

    def probe(self, number: int, *, others_open: bool) -> None:
        caller, probes = self.caller, self.caller.spelling.probes
        ways = {"top_k": caller.spelling.top} | {way.name: way for way in probes.lists}
        for name, way in ways.items():
            self._probe_list(name, partial(self._plain_list, way))
        if main := self.main:
            with self._unless_unanswered("top_k"):
                self.noise = measure_noise(main, -1000 * (number + 1))
            with self._unless_unanswered("sampled_token"):
                self._add(value_probes.probe_sampled_token(main))
        if probes.post_sampling:
            through = main.way if main else [*ways.values()][-1]
            self._probe_list("post_sampling_probs", partial(value_probes.post_sampling_list, caller, through))
        for name in probes.chosen:
            with self._unless_unanswered(name):
                self._add(value_probes.probe_chosen_ids(caller, name, main))
        if probes.echoes:
            with self._unless_unanswered("prompt_logprobs"):
                self._add(value_probes.probe_echo(caller))
        self._probe_steering(others_open)

    def probe_further(self, *, read_sampler: bool) -> None:
        """The probes that yield no extractor, and so matter only to an audit."""
        caller, probes = self.caller, self.caller.spelling.probes
        with self._unless_unanswered(sampler_probe.CHANNEL):
            self._add(sampler_probe.probe_sampler(caller, read=read_sampler))
        with self._unless_unanswered(truncation_probe.CHANNEL):
            self._add(truncation_probe.probe_truncation(caller))
        # A constraint through which values can be read is the cheaper channel.
        if not any(self.channels[steering.channel].extractor for steering in self.obeyed):
            with self._unless_unanswered(choice_probes.CHOICE_CHANNEL):
                self._add(choice_probes.probe_choice(caller, self.obeyed))
        for tool in probes.tools:
            with self._unless_unanswered(choice_probes.TOOL_CHANNEL):
                self._add(choice_probes.probe_tool_schemas(caller, tool))
        if probes.forced_calls and (main := self.main):
            with self._unless_unanswered("tools"):
                self._add(steering_probes.probe_forced_calls(main, probes.forced_calls))
        for name in probes.bans:
            with self._unless_unanswered(name):
                self._add(steering_probes.probe_ban(caller, name))
        with self._unless_unanswered("other_fields"):
            self.tokens = caller.ask(caller.probe).tokens
            self._add(*surface_probes.probe_other_fields(caller))
        if not caller.streamed:
            self.capacity = surface_probes.probe_capacity(caller)

    def finish_lists(self, *, lengthen: bool) -> None:
        for name, top_k in self.lists.items():
            if self.channels[name].open:
                try:
                    if lengthen:
                        top_k.lengthen(LONG_STEPS)
                    top_k.check_whole()
                except (Refused, Unanswered):
                    check_still_answers(self.caller)
                finally:
                    self._add(value_probes.list_channel(name, top_k))

    def _probe_steering(self, others_open: bool) -> None:
        caller, spelling = self.caller, self.caller.spelling
        lists = [top_k for top_k in (self.main, self.lists.get("post_sampling_probs")) if top_k]
        if spelling.takes_bias:
            with self._unless_unanswered(*steering_probes.BIAS_CHANNELS):
                search = not (
                    others_open or any(channel.extractor and not channel.top_k for channel in self.channels.values())
                )
                outcome = steering_probes.probe_bias(caller, lists, self.noise.step, search=search)
                self.bias, self.bias_limit = outcome.effect, outcome.limit
                self._add(*outcome.channels)
        for name in dict.fromkeys(steering.channel for steering in spelling.probes.constraints):
            steerings = [steering for steering in spelling.probes.constraints if steering.channel == name]
            with self._unless_unanswered(name):
                channel, obeyed = steering_probes.probe_constraint(caller, name, steerings, lists)
                self._add(channel)
                self.obeyed += obeyed

    def _plain_list(self, way: ListField) -> TopKProbe | None:
        top_k = TopKProbe(self.caller, way)
        if not top_k.begin():
            return None
        self.follows_temperature |= top_k.choose_temperature()
        return top_k

    def _probe_list(self, name: str, begin: Callable[[], TopKProbe | None]) -> None:
        with self._unless_unanswered(name):
            if (top_k := begin()) is None:
                self._add(shut(self.caller, name, "it gives no values"))
                return
            self.lists[name] = top_k
            try:
                top_k.lengthen(MODEST_STEPS)
            finally:
                self._add(value_probes.list_channel(name, top_k))

    def _add(self, *channels: Channel) -> None:
        self.channels |= {channel.name: channel for channel in channels}

    @contextmanager
    def _unless_unanswered(self, *channels: str) -> Iterator[None]:
        try:
            yield
        except (Refused, Unanswered) as error:
            for name in channels:
                if not (name in self.channels and self.channels[name].open):
                    self._add(Channel(name, self.caller.route, None, f"not answered: {error}"))
            check_still_answers(self.caller)


@dataclass
class Survey:
    """Filled in as the probes go, so that what was found outlasts a `Stopped`."""

    server: Server
    thorough: bool = False
    """Whether to go beyond the channels through which chosen tokens can be read."""
    routes: list[RouteSurvey] = field(default_factory=list)
    elsewhere: list[Channel] = field(default_factory=list)
    """Of routes that were only looked for, or that could not be used."""
    looked_for: int = 0
    """How many routes were asked whether they exist."""
    spare: list[Route] = field(default_factory=list)
    """The routes that are left for `run_spare`."""

    @property
    def channels(self) -> list[Channel]:
        return [*(channel for route in self.routes for channel in route.channels.values()), *self.elsewhere]

    @property
    def _choosers(self) -> list[LogitExtractor]:
        """The extractors of chosen tokens, as against whatever a list holds."""
        return [channel.extractor for channel in self.channels if channel.extractor and not channel.top_k]

    def run(self, options: ServerOptions, progress: Progress, *, first_only: bool = False) -> None:
        """`first_only` ends the probes once there is a cheap way to whole vectors."""
        server = self.server
        server.identify(options.served_model)
        known = known_routes(server.client.address, server.metadata.dialect)
        routes = [route for route in known if not options.route or route.path in options.route]
        self.spare = [route for route in routes if route.spare]
        self._probe([route for route in routes if not route.spare], progress, first_only)

    def run_side_routes(self, progress: Progress) -> None:
        progress.note("Looking for other routes")
        self.looked_for += len(routes := known_side_routes())
        self.elsewhere.extend(surface_probes.probe_side_routes(self.server, routes))
        check_still_answers(self.routes[0].caller)

    def run_spare(self, progress: Progress) -> None:
        routes, self.spare = self.spare, []
        self._probe(routes, progress, first_only=False)

    def _probe(self, routes: list[Route], progress: Progress, first_only: bool) -> None:
        done, enough = len(self.routes), False
        for route in routes:
            self.looked_for += 1
            try:
                caller = open_route(self.server, route)
            except Unanswered as error:
                self.elsewhere.append(Channel("top_k", route.name, None, f"not answered: {error}"))
                continue
            if caller:
                progress.note(f"Probing {route.name}")
                self.routes.append(found := RouteSurvey(caller))
                found.probe(len(self.routes), others_open=bool(self._choosers))
                if self.thorough:
                    sampler = (each.open for each in self.channels if each.name == sampler_probe.CHANNEL)
                    found.probe_further(read_sampler=not any(sampler))
                check_still_answers(caller)
            if enough := first_only and any(extractor.batch >= _WIDE_BATCH for extractor in self._choosers):
                break
        # Long lists come last, as they are the likeliest to trouble a server.
        for found in self.routes[done:]:
            found.finish_lists(lengthen=not enough)
        if self.routes:
            check_still_answers(self.routes[0].caller)

    def noise_of(self, channel: Channel) -> Noise:
        return next((route.noise for route in self.routes if route.caller.route == channel.route), Noise())

    def capacity_of(self, channel: Channel) -> Capacity:
        """A stream is taken to carry what its route does."""
        path = channel.request.path if channel.request else None
        return next((route.capacity for route in self.routes if route.caller.path == path), Capacity())

    def cheapest(self) -> Channel | None:
        """The open channel that fills a table with the least work for the server."""
        columns = min(_USUAL_COLUMNS, self.server.vocabulary.least_size // 2)

        def work(extractor: LogitExtractor) -> tuple[bool, float]:
            batches = -(-columns // extractor.batch)
            entries = extractor.entries(min(columns, extractor.batch))
            return extractor.is_patchy, batches * max(extractor.REQUESTS, entries / _ENTRIES_WORTH_A_REQUEST)

        readable = [(work(channel.extractor), channel) for channel in self.channels if channel.extractor]
        return min(readable, key=lambda pair: pair[0])[1] if readable else None
