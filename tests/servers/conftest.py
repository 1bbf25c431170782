import time

import pytest

import holdback
from holdback.dialects import transport
from tests.guard.models import write_pair_writer
from tests.support.gguf_files import CHAT_TEMPLATE, saved_both_ways
from tests.support.standins.hosting import hosted


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that the transport asked to sleep. It does not sleep them."""

    class Clock:
        monotonic, time = time.monotonic, time.time
        sleep = (slept := []).append

    monkeypatch.setattr(transport, "time", Clock)
    return Clock.slept


@pytest.fixture
def audit():
    """Audit a stand-in. Only its completions route is probed, unless `route` says otherwise."""

    def run(standin, route="/v1/completions", **options):
        with hosted(standin) as url:
            return holdback.audit(url, route=route, rate=1e6, **options)

    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """32 wide, with 934 tokens."""
    return saved_both_ways(tmp_path_factory.mktemp("served"), 32)


@pytest.fixture(scope="session")
def pair_writer(tmp_path_factory):
    """A GGUF file that writes no stray byte. llama.cpp fails on those, which by chance makes an audit inconclusive."""
    return write_pair_writer(tmp_path_factory.mktemp("pairs"), template=CHAT_TEMPLATE)
