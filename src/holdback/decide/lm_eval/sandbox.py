"""Run a generated Python program under bubblewrap and a seccomp filter, and say whether it reached its end.

RLIMIT_NPROC does not bind root, and RLIMIT_AS counts neither child processes nor memory held by the kernel,
so the calls that would get round them are refused outright.
"""

import errno
import json
import platform
import secrets
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from holdback.core.errors import InputError, RunError

MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCHITECTURES = (0xC000003E, 0xC00000B7)
_REFUSED_CALLS = {
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "io_uring_setup": (425, 425),
    # The user's kernel keyring is inherited across namespaces.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}

_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET = 0, 4
_FIRST_X32_CALL = 0x40000000


def seccomp_filter(machine: str) -> bytes:
    """A classic BPF program. Calls made through another ABI have other numbers, so they are all refused."""
    column = MACHINES.index(machine)
    refuse = _instruction(_RETURN, 0x00050000 | errno.EPERM)
    allow = _instruction(_RETURN, 0x7FFF0000)
    program = [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_JUMP_IF_EQUAL, _AUDIT_ARCHITECTURES[column], skip_if_true=1),
        refuse,
        _instruction(_LOAD, _NUMBER_OFFSET),
        _instruction(_JUMP_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_false=1),
        refuse,
    ]
    for numbers in _REFUSED_CALLS.values():
        if (number := numbers[column]) is not None:
            program += [_instruction(_JUMP_IF_EQUAL, number, skip_if_false=1), refuse]
    return b"".join([*program, allow])


def _instruction(operation: int, operand: int, *, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, operand)


_STARTED = "started "

# An exit status proves nothing, since a program may exit with 0 before its tests run. So the runner
# reports a token that is written only once the last test has returned. Output is dropped in Python,
# because a handle on the host's /dev/null would let a program started by root change its permissions.
_RUNNER = f"""
import io, json, os, random, resource, sys

class Discard(io.TextIOBase):
    def write(self, text):
        return len(text)

def run():
    job = json.load(sys.stdin)
    for name, limit in job["limits"].items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    report = os.dup(1)
    os.write(report, b"{_STARTED}")
    os.closerange(0, 3)
    sys.stdout = sys.stderr = Discard()
    random.seed(0)
    exec(job["program"], dict())
    os.write(report, job["token"].encode())
    os._exit(0)

run()
"""

_FORK_IS_REFUSED = """
import os
try:
    os.fork()
except PermissionError:
    pass
else:
    raise SystemExit
"""

_HOW_TO_FIX = "Install bubblewrap on Linux and allow it to create user namespaces, or leave out --run-generated-code."


class Sandbox:
    """One process with the standard library, no network and nowhere to write. Checked on construction."""

    def __init__(self, *, cpu_seconds: int = 10, wall_seconds: float = 30, memory_bytes: int = 2**30) -> None:
        bubblewrap = shutil.which("bwrap")
        if bubblewrap is None:
            raise _no_sandbox("bubblewrap (bwrap) is not installed")
        if platform.machine() not in MACHINES:
            raise _no_sandbox(f"there is no system call filter for {platform.machine()}")
        self._bubblewrap = bubblewrap
        self._wall_seconds = wall_seconds
        self._limits = {
            "RLIMIT_CPU": cpu_seconds,
            "RLIMIT_AS": memory_bytes,
            "RLIMIT_FSIZE": 0,
            "RLIMIT_CORE": 0,
            "RLIMIT_NOFILE": 64,
        }
        try:
            confined = self.passes(_FORK_IS_REFUSED)
        except RunError as error:
            raise _no_sandbox(error.cause) from error
        if not confined:
            raise _no_sandbox("bubblewrap does not enforce the process limit here")

    def passes(self, program: str) -> bool:
        token = secrets.token_hex(16)
        try:
            report = self._run(program, token)
        except OSError as error:
            report = str(error)
        # A sandbox that failed to start must not look like a model that wrote a wrong program.
        if _STARTED not in report:
            reason = report.strip().rpartition("\n")[2] or "no message"
            raise RunError(f"bubblewrap could not start Python ({reason})", _HOW_TO_FIX)
        return report.endswith(_STARTED + token)

    def _run(self, program: str, token: str) -> str:
        job = {"program": program, "token": token, "limits": self._limits}
        with (
            _file_holding(json.dumps(job).encode()) as job_file,
            _file_holding(seccomp_filter(platform.machine())) as filter_file,
        ):
            process = subprocess.Popen(
                [self._bubblewrap, "--seccomp", str(filter_file.fileno()), *_confined_python()],
                stdin=job_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=(filter_file.fileno(),),
                env={},
            )
        # The pipe is read only afterwards, so its capacity bounds what a program can send back.
        with process:
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(self._wall_seconds)
            finally:
                process.kill()
            assert process.stdout is not None
            report: bytes = process.stdout.read(4096)
        return report.decode(errors="replace")


def _confined_python() -> list[str]:
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    prefix = Path(sys.base_prefix).resolve()
    # Not the whole of /usr: container images often keep their owner's files in /usr/src or /usr/local.
    readable = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", prefix / "lib", prefix / sys.platlibdir, python]
    return [
        *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *(part for path in dict.fromkeys(map(str, readable)) for part in ("--ro-bind-try", path, path)),
        *("--remount-ro", "/", "--chdir", "/"),
        *("--setenv", "LD_LIBRARY_PATH", str(prefix / "lib"), "--setenv", "PYTHONHASHSEED", "0"),
        *(str(python), "-S", "-B", "-P", "-X", "utf8", "-c", _RUNNER),
    ]


@contextmanager
def _file_holding(content: bytes) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file


def _no_sandbox(reason: str) -> InputError:
    return InputError(f"--run-generated-code needs a sandbox, but {reason}", _HOW_TO_FIX)
