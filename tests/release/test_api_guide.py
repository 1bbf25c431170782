"""docs/protect-an-api.md word for word, on free ports and a real llama.cpp."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import torch
import transformers

from holdback.guarding.secret_files import mark_secret, stored_secret
from holdback.guarding.text_mark import read_text_mark
from tests.project.test_guides import lines_of
from tests.release.conftest import set_scene
from tests.support import forked
from tests.support.llama_server import free_port, started

QUICKER = {"audit": "--rate 1000", "check": "--rate 1000 --scoring-rows 8"}


@pytest.fixture
def ports():
    return {port: str(free_port()) for port in ("8080", "8081")}


@pytest.fixture
def follow(command, ports, request, monkeypatch, tmp_path):
    """Runs one line, and gives what it printed."""
    shutil.copytree(set_scene(request, monkeypatch), tmp_path / "examples")
    monkeypatch.setenv("LLAMA_CPP", str(Path(os.environ["HOLDBACK_GGUF_CONVERTER"]).parent))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)

    def run(line):
        line = re.sub("|".join(ports), lambda port: ports[port[0]], line)
        words = shlex.split(os.path.expandvars(line.rstrip("& ")))
        if adding := re.fullmatch(r"KEY=\$\(holdback (.*)\)", line):
            monkeypatch.setenv("KEY", command(adding[1]).out.strip())
        elif words[0] == "export":
            name = words[1].partition("=")[0]
            monkeypatch.setenv(name, subprocess.getoutput(f'{line}; printf %s "${name}"'))
        elif words[0] == "llama-server":
            servers.enter_context(started([*words, "--threads", "1"], f"http://127.0.0.1:{ports['8080']}/health"))
        elif words[:2] == ["holdback", "guard"]:
            program = [sys.executable, "-m", *words, "--port", ports["8081"], "--requests-per-minute", "100000"]
            servers.enter_context(started(program, f"http://127.0.0.1:{ports['8081']}/health"))
        elif words[:2] == ["python", "examples/merge.py"]:
            monkeypatch.setattr(sys, "argv", words[1:])
            runpy.run_path(words[1], run_name="__main__")
        elif words[0] == "python":
            done = forked.python(*words[1:])
            assert done.returncode == 0, done.stderr
        elif words[0] == "curl":
            return json.loads(subprocess.check_output(words))
        else:
            rest, _, code = line.removeprefix("holdback ").partition("# exits ")
            done = command(f"{rest} {QUICKER.get(words[1], '')} --json")
            assert done.code == int(code or 0), (line, done.err, done.out[:2000])
            return json.loads(done.out)
        return None

    with ExitStack() as servers:
        yield run


@pytest.mark.needs("llama.cpp", "gguf-converter")
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_guide_closes_the_shortcuts_marks_the_answers_and_prices_the_copy(follow, ports):
    _, bare, answer, guarded, checked = filter(None, map(follow, lines_of("docs/protect-an-api.md")))
    assert [each["verdict"] for each in (bare, guarded, checked)] == ["leaks", "holds", "leaks"]
    assert answer["usage"]["completion_tokens"] > 0
    assert checked["distillation"]["tokens_to_50"] < 1_000_000

    def ask(port, key, **fields):
        body = {"prompt": "When will", "temperature": 0, "max_tokens": 64, "ignore_eos": True, "cache_prompt": False}
        url = f"http://127.0.0.1:{ports[port]}/v1/completions"
        reply = httpx.post(url, json=body | fields, headers={"authorization": f"Bearer {key}"}, trust_env=False)
        return reply.json()["choices"][0]["text"] if reply.is_success else reply.status_code

    acme, own = os.environ["KEY"], stored_secret("upstream", None)
    bias = read_text_mark(Path("holdback-runs/adapter-text-mark")).bias(mark_secret(None), "acme")
    assert ask("8081", acme) == ask("8080", own, logit_bias=bias)
    assert ask("8080", acme) == 401


def test_merge_takes_an_adapter_of_the_owners(small, request, monkeypatch, tmp_path):
    peft = pytest.importorskip("peft")
    adapter = shutil.copytree(set_scene(request, monkeypatch) / "adapter", tmp_path / "own")
    script = shutil.copy(small.examples / "merge.py", tmp_path)
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path / "merged"), "--adapter", str(adapter)])
    runpy.run_path(script, run_name="__main__")
    ids = torch.tensor([[5, 6, 7]])
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    truth = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    torch.testing.assert_close(merged(ids).logits, truth(ids).logits, atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template is None
