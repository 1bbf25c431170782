"""Each guard is tried on a file or listener that the test makes."""

import socket
import time
from pathlib import Path

import pytest

from holdback.core.errors import InputError, RunError
from holdback.decide.lm_eval import Suite
from holdback.decide.lm_eval.sandbox import Sandbox

needs_bubblewrap = pytest.mark.needs("bubblewrap")


@pytest.fixture(scope="module")
def sandbox() -> Sandbox:
    return Sandbox()


def raising(error: str, statement: str) -> str:
    """A program that passes only if the statement fails in that way, and not by a slip in the test."""
    return f"import os, socket\ntry:\n    {statement}\nexcept {error}:\n    pass\nelse:\n    assert False"


@needs_bubblewrap
def test_a_right_program_passes(sandbox: Sandbox) -> None:
    assert sandbox.passes("import hashlib, math, re, typing\nprint('é')\nassert math.isqrt(17) == 4")


@pytest.mark.parametrize(
    "program",
    [
        "assert False",
        "def (",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "input()",
        "\0",
        "'\ud800'",
    ],
    ids=ascii,
)
@needs_bubblewrap
def test_a_program_that_does_not_reach_its_end_fails(sandbox: Sandbox, program: str) -> None:
    assert not sandbox.passes(program)


@needs_bubblewrap
def test_files_can_be_neither_read_nor_written(sandbox: Sandbox, tmp_path: Path) -> None:
    private = tmp_path / "private.txt"
    private.write_text("mine")
    assert sandbox.passes(raising("FileNotFoundError", f"open({str(private)!r})"))
    assert sandbox.passes(raising("OSError", f"open({str(private)!r}, 'w')"))
    assert sandbox.passes(raising("OSError", f"os.makedirs({str(tmp_path)!r})"))
    assert private.read_text() == "mine"


@needs_bubblewrap
def test_the_environment_is_hidden(sandbox: Sandbox, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOLDBACK_TEST_VALUE", "mine")
    assert sandbox.passes(raising("KeyError", "os.environ['HOLDBACK_TEST_VALUE']"))


@needs_bubblewrap
def test_a_loopback_listener_cannot_be_reached(sandbox: Sandbox) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert sandbox.passes(raising("OSError", f"socket.socket().connect({listener.getsockname()})"))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@needs_bubblewrap
def test_memory_and_processes_are_limited(sandbox: Sandbox) -> None:
    assert sandbox.passes(raising("MemoryError", "bytes(2**30)"))
    assert sandbox.passes(raising("PermissionError", "os.fork()"))
    assert sandbox.passes(raising("PermissionError", "os.memfd_create('more')"))


@needs_bubblewrap
def test_output_is_discarded(sandbox: Sandbox, capfd: pytest.CaptureFixture[str]) -> None:
    assert sandbox.passes("import sys\nprint('x' * 10**7)\nprint('x' * 10**7, file=sys.stderr)")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("limits", "program"),
    [({"cpu_seconds": 1}, "while True: pass"), ({"wall_seconds": 2}, "import time; time.sleep(60)")],
)
@needs_bubblewrap
def test_time_is_limited(limits: dict[str, int], program: str) -> None:
    start = time.monotonic()
    assert not Sandbox(**limits).passes(program)
    assert time.monotonic() - start < 20


def test_no_bubblewrap_means_no_code(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"bubblewrap \(bwrap\) is not installed"):
        Suite(["humaneval"], data=tmp_path, rows=1, run_code=True)


@needs_bubblewrap
def test_a_failing_bubblewrap_is_never_a_wrong_answer(
    sandbox: Sandbox, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    failing = tmp_path / "bwrap"
    failing.write_text("#!/bin/sh\necho 'bwrap: no namespaces' >&2\nexit 1\n")
    failing.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="no namespaces"):
        Sandbox()
    monkeypatch.setattr(sandbox, "_bubblewrap", str(failing))
    with pytest.raises(RunError, match="no namespaces"):
        sandbox.passes("pass")
