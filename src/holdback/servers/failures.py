"""The ways in which a request can end without a reply to read."""

from holdback.errors import RunError


class Refused(Exception):
    """The server understood the request and said no."""

    def __init__(self, status: int, message: str, body: bytes) -> None:
        super().__init__(f"status {status}, {message}" if message else f"status {status}")
        self.status, self.body = status, body

    @property
    def is_of_route(self) -> bool:
        """Whether the route itself is missing or shut, and not just something in this request."""
        return self.status in (403, 404, 405, 410, 501)


class Unanswered(Exception):
    """This request failed or its reply cannot be read, which shows nothing either way."""


class Failed(Unanswered):
    """The server's own error. llama.cpp fails on a sampled token that is part of a character, so try another."""


class Stopped(RunError):
    """No more requests can be sent. The answers so far still hold, so a later run can go on from them."""


class Cut(Stopped):
    """The connection fails."""


class BudgetSpent(Stopped):
    def __init__(self, budget: int) -> None:
        fix = "Raise --budget (for check, --max-requests), with the same --out."
        super().__init__(f"The budget of {budget:,} requests is spent", fix)


class Changed(Stopped):
    """The server is no longer the one that gave the earlier answers."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "Run the command again while the server stays as it is.")
