"""Following docs/release.md word for word, on free ports."""

import datetime
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from holdback import cli
from tests.support import forked
from tests.support.llama_server import started

GUIDE = Path(__file__).parents[2] / "docs" / "release.md"
NEXT_YEAR = (datetime.date.today() + datetime.timedelta(days=365)).isoformat()


def follow_guide(ports, servers, patch):
    text = re.sub("|".join(ports), lambda port: ports[port[0]], GUIDE.read_text()).replace("2027-06-30", NEXT_YEAR)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "toml":
            Path("holdback.toml").write_text(block)
            continue
        for line in block.splitlines():
            follow(line, ports, servers, patch)


def follow(line, ports, servers, patch):
    words = shlex.split(os.path.expandvars(line.rstrip("& ")))
    if words[0] == "cd":
        patch.chdir(words[1])
    elif words[0] == "llama-server":
        servers.enter_context(started([*words, "--threads", "1"], f"http://127.0.0.1:{ports['8080']}/health"))
    elif words[:2] == ["holdback", "guard"]:
        # The rates only set how long the check waits between requests.
        program = [sys.executable, "-m", *words, "--port", ports["8081"], "--requests-per-minute", "100000"]
        servers.enter_context(started(program, f"http://127.0.0.1:{ports['8081']}/health"))
    elif words[0] == "holdback":
        assert exit_code_of([*words, "--rate", "1000"] if words[1] == "check" else words) == 0, line
    elif words[:2] == ["python", "merge.py"]:
        patch.setattr(sys, "argv", words[1:])
        runpy.run_path(words[1], run_name="__main__")
    elif words[0] == "python":
        done = forked.python(*words[1:])
        assert done.returncode == 0, done.stderr
    else:
        subprocess.run(words, check=True)


def exit_code_of(words):
    with mock.patch.object(sys, "argv", words), pytest.raises(SystemExit) as stop:
        cli.main()
    return stop.value.code
