"""The threads that run the model, shared fairly between keys. The event loop stays free to refuse and to report."""

import asyncio
import collections
import contextlib
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Generic, TypeVar

from holdback.guarding import asgi
from holdback.guarding.asgi import Receive, Refusal
from holdback.guarding.keys import Customer

Output = TypeVar("Output")

UNREAD_BYTES = 16 * 2**20
"""A key's work pauses while this much of what was made for it waits to be read."""
_MAX_STARTED_KEYS = 8
"""Each job that was started holds a cache."""
_ACTIVE_SECONDS = 0.1
"""For this long after its last turn, a key's next request is expected, and batches are kept short for it."""
_MIN_SHARE = 2
_GATHER_SECONDS = 0.003


class Job(Generic[Output]):
    """Made on the event loop, and worked on by a thread in one turn or several."""

    def __init__(self, customer: Customer, weight: float = math.inf) -> None:
        self.customer, self.weight = customer, weight
        self.started = self.ended = False
        self.unread_bytes = 0
        self.outbox: asyncio.Queue[tuple[Output, int] | Refusal | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def end(self, refusal: Refusal | None = None) -> None:
        if not self.ended:
            self.ended = True
            self.post(refusal)

    def post(self, message: tuple[Output, int] | Refusal | None) -> None:
        # At shutdown, a turn can outlast the event loop.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.outbox.put_nowait, message)

    @contextlib.contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.end(refusal)
        except Exception as error:  # Its text may quote a prompt or a tensor's shape, so only its type is kept.
            logging.getLogger("holdback").error("A request failed with %s", type(error).__name__)
            self.end(Refusal(500, "model_failed", "The server could not run this request. Tell its owner."))


AnyJob = TypeVar("AnyJob", bound=Job)  # type: ignore[type-arg]


class Scheduler(Generic[AnyJob]):
    """Gives the next turn to the key that has had the least time. No key has two threads at once.

    `run_turn` gets one job or, up to `batch_weight`, several. A job gets turns until it has ended, and a key's jobs
    start in the order in which they came.
    """

    def __init__(
        self,
        run_turn: Callable[[list[AnyJob]], None],
        *,
        threads: int = 1,
        batch_weight: int = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._run_turn, self._batch_weight, self._clock = run_turn, batch_weight, clock
        self._changed = threading.Condition()
        self._queues: dict[str, list[AnyJob]] = {}
        self._running: set[str] = set()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._front = 0.0
        self._last_turns: dict[str, float] = {}
        self._nearby: set[str] = set()
        self._unread: collections.Counter[str] = collections.Counter()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, name="holdback-model", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    async def outputs(self, job: Job[Output], receive: Receive) -> AsyncGenerator[Output, None]:
        """Queue the job. An output counts as unread until the next is asked for. A caller who hangs up ends the job."""
        hang_up = asyncio.create_task(asgi.until_disconnect(receive))
        hang_up.add_done_callback(lambda _: job.end(Refusal(499, "hung_up", "The caller closed the connection.")))
        with self._changed:
            name = job.customer.name
            # Time that a key left unused is not saved up.
            self._seconds[name] = max(self._seconds[name], self._front)
            if name not in self._queues:
                self._note_round_trip(name)
            self._queues.setdefault(name, []).append(job)  # type: ignore[arg-type]
            self._changed.notify()
        try:
            while (message := await job.outbox.get()) is not None:
                if isinstance(message, Refusal):
                    raise message
                yield message[0]
                self._count_unread(job, -message[1])
        finally:
            with self._changed:
                job.ended = True
                self._count_unread(job, -job.unread_bytes)
                self._forget_ended(name)
            hang_up.cancel()

    def _note_round_trip(self, name: str) -> None:
        if name in self._running or self._clock() - self._last_turns.get(name, -math.inf) <= _GATHER_SECONDS:
            self._nearby.add(name)
        else:
            self._nearby.discard(name)

    def deliver(self, job: Job[Output], output: Output, nbytes: int) -> None:
        with self._changed:
            if not job.ended:
                self._count_unread(job, nbytes)
                job.post((output, nbytes))

    def _count_unread(self, job: Job[Output], nbytes: int) -> None:
        with self._changed:
            if nbytes < 0 and self._unread[job.customer.name] >= UNREAD_BYTES:
                self._changed.notify()
            job.unread_bytes += nbytes
            self._unread[job.customer.name] += nbytes

    def _forget_ended(self, name: str) -> None:
        if waiting := [job for job in self._queues.pop(name, ()) if not job.ended]:
            self._queues[name] = waiting
        if self._queues:
            self._changed.notify()

    def _work(self) -> None:
        while jobs := self._next_turn():
            began = self._clock()
            self._run_turn(jobs)
            now = self._clock()
            with self._changed:
                for job in jobs:
                    self._seconds[job.customer.name] += (now - began) / len(jobs)
                for name in {job.customer.name for job in jobs}:
                    self._running.remove(name)
                    self._last_turns[name] = now
                    self._forget_ended(name)
                if self._batch_weight:
                    self._gather({job.customer.name for job in jobs} & self._nearby, now - began)
            # Or an idle thread would keep the last turn's requests and caches.
            del jobs, job

    def _gather(self, names: set[str], seconds: float) -> None:
        """A nearby key asks again at once, and would wait out a whole turn if it just missed the next."""
        self._changed.wait_for(lambda: self._closed or names <= self._queues.keys(), min(seconds, _GATHER_SECONDS))

    def _next_turn(self) -> list[AnyJob]:
        with self._changed:
            while not self._closed and not (names := self._ready_keys()):
                self._changed.wait()
            if self._closed:
                return []
            self._front = max(self._front, self._seconds[names[0]])
            jobs = self._batch(names) if self._batch_weight else self._queues[names[0]][:1]
            for job in jobs:
                job.started = True
                self._running.add(job.customer.name)
            return jobs

    def _ready_keys(self) -> list[str]:
        started = {name for name, queue in self._queues.items() if queue[0].started}
        names = started if len(started) >= _MAX_STARTED_KEYS else set(self._queues)
        ready = (name for name in names - self._running if self._unread[name] < UNREAD_BYTES)
        return sorted(ready, key=self._seconds.__getitem__)

    def _batch(self, names: list[str]) -> list[AnyJob]:
        """No key gets much more of a batch than the most modest active key asks for, since all wait for all of it."""
        since = self._clock() - _ACTIVE_SECONDS
        self._last_turns = {name: when for name, when in self._last_turns.items() if when > since}
        asked = (sum(job.weight for job in self._queues.get(name, ())) for name in {*names, *self._last_turns})
        share, room, jobs = max(_MIN_SHARE, min(asked)), float(self._batch_weight), []
        for name in names:
            taken = 0.0
            for job in self._queues[name]:
                if job.weight > room or (taken and taken + job.weight > share):
                    break
                jobs.append(job)
                taken, room = taken + job.weight, room - job.weight
        return jobs
