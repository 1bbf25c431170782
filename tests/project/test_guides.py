"""Every command in the guides, in order, with the exit code that the guide gives it.

The README's commands run on the example, offline, with only distilgpt2 in the hub's cache. The guides run word for word
on a tiny stand-in for it. The commands that a plan prints are among them.
"""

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
from types import SimpleNamespace

import huggingface_hub as hub
import pytest

from holdback.trace.marks import patterns
from holdback.trace.marks import run as mark
from tests.project.conftest import BASE, go_offline
from tests.support import plain, tiny
from tests.support.llama_server import free_port, started

CHECKOUT = Path(__file__).parents[2]
GUIDES = ("ship-a-fine-tune.md", "tune-at-home.md", "protect-an-api.md", "trace-a-copy.md")
DEFAULT_PORTS = {"guard": "8081", "serve": "8000"}
# What makes a command quick, and changes nothing else.
SHORTENED = {
    "plan": "--samples 2 --seeds 1 --fit-tokens 0 --distil-tokens 0",
    "harden": "--private 0-1 --train-tokens 64 --epochs 1 --learning-rate 1e-4 --scoring-rows 2",
    "audit": "--rate 1000",
    "check": "--rate 1000 --scoring-rows 8",
    "match": "--tokens 64",
}
SHORT_ADMISSION = "--tokens 400"
CALIBRATION_TOKENS = 32
SHORT_SERVER = f"""
import sys
from holdback.cli import main
if sys.argv[1] == "serve":
    from holdback.trace.marks import patterns
    patterns.CALIBRATION_TOKENS = {CALIBRATION_TOKENS}
main()
"""


def lines_of(page):
    return "".join(re.findall(r"```sh\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)).splitlines()


def words_of(line):
    return shlex.split(re.sub(r"^KEY=\$\((.*)\)", r"\1", line.rstrip("& ")), comments=True)


GUIDE_COMMANDS = [words_of(line) for guide in GUIDES for line in lines_of(f"docs/{guide}")]
README_COMMANDS = [["holdback", *words[1:]] for words in map(words_of, lines_of("README.md")) if "holdback" in words[0]]


@pytest.fixture
def follow(command, small_example, monkeypatch, tmp_path):
    """Runs a guide in the test's folder, on free ports. Gives the result of each command that has one."""
    for module in (patterns, mark):
        monkeypatch.setattr(module, "CALIBRATION_TOKENS", CALIBRATION_TOKENS)
    ports = {port: str(free_port()) for port in ("8080", *DEFAULT_PORTS.values())}

    def start(words):
        port = ports[DEFAULT_PORTS[words[1]]]
        program = [sys.executable, "-c", SHORT_SERVER, *words[1:], "--port", port]
        route = "v1/models" if words[1] == "guard" else "health"
        return started(program, f"http://127.0.0.1:{port}/{route}", cwd=tmp_path, env=os.environ)

    def run(guide):
        results = []
        with ExitStack() as servers:
            for written in lines_of(f"docs/{guide}"):
                line = re.sub(rf"\b({'|'.join(ports)})\b", lambda port: ports[port[0]], written)
                words = words_of(line)
                if line.startswith("KEY="):
                    done = command(f"{shlex.join(words[1:])} {SHORT_ADMISSION if '--adapter' in words else ''}")
                    assert done.code == 0, (line, done.err)
                    monkeypatch.setenv("KEY", done.out.strip())
                elif words[0] == "curl":
                    monkeypatch.setenv("no_proxy", "127.0.0.1")
                    results.append(json.loads(subprocess.check_output(line, shell=True)))
                elif words[0] == "export":
                    name = words[1].partition("=")[0]
                    monkeypatch.setenv(name, subprocess.getoutput(f'{line}; printf %s "${name}"'))
                elif words[0] == "python":
                    monkeypatch.setattr(sys, "argv", words[1:])
                    runpy.run_path(words[1], run_name="__main__")
                elif line.endswith("&"):
                    servers.enter_context(start(words))
                elif words[0] == "holdback":
                    done = command(f"{shlex.join(words[1:])} {SHORTENED.get(words[1], '')} --json")
                    code = re.search(r"# exits (\d)", line)
                    assert done.code == (int(code[1]) if code else 0), (line, done.err, done.out[:2000])
                    results.append(json.loads(done.out))
                else:
                    subprocess.run(line, shell=True, cwd=tmp_path, check=True)
        return results

    return run


def test_the_readme_begins_as_the_first_guide_does_and_has_no_other_commands_than_the_guides():
    assert README_COMMANDS[0] == GUIDE_COMMANDS[0]
    assert [words for words in README_COMMANDS if words not in GUIDE_COMMANDS] == []


def in_any_order(words):
    """A command's first words, and each flag with its values."""
    return sorted(re.split(r" (?=--)", shlex.join(words)))


def printed_but_in_no_guide(plan):
    """The commands for the other needs name other customers, and tests/plan/test_advice.py runs them."""
    answers, tuning, _ = plan["recommendations"]
    printed = [answers["command"], *answers["then"], *tuning["fallback"]]
    assert printed
    return [line for line in printed if in_any_order(shlex.split(line)) not in map(in_any_order, GUIDE_COMMANDS)]


def test_offline_the_readme_plans_the_real_example_and_advises_no_split(command, real_example):
    done = command(f"{shlex.join(README_COMMANDS[0][1:])} {SHORTENED['plan']} --max-tokens 24 --json")
    assert done.code == 0, done.err
    plan = json.loads(done.out)
    assert [each["deployment"] for each in plan["recommendations"]] == ["api", "api", "whole"]
    assert plan["base_curve"][0]["recovery"] > 0.5


def test_ship_a_fine_tune(follow, monkeypatch):
    # A split needs the hub's word that the base is public. Its files still come from the cache.
    monkeypatch.setattr(hub, "model_info", lambda name, **_: SimpleNamespace(private=name != BASE))
    # The stand-in's tokens are bytes, which are too few for a text mark.
    monkeypatch.setattr("holdback.decide.plan.run.FEWEST_TOKENS", 0)
    plan, unhardened, hardened, second_plan, halves = follow("ship-a-fine-tune.md")
    advice = {each["need"]: each for each in plan["recommendations"]}
    assert {need: each["deployment"] for need, each in advice.items()} == {
        "answers": "api",
        "tuning": "api",
        "premises": "whole",
    }
    assert printed_but_in_no_guide(plan) == []
    assert (plan["base"], unhardened["verdict"]) == (BASE, "leaks")
    assert hardened["base_loss"] > hardened["curve"][0]["loss"] > hardened["tuned_loss"]
    assert second_plan["recommendation"]["ground"] == "hardened"
    assert (halves["private_layers"], halves["base_equality"]["differing"]) == ([0, 1], 0)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_tune_at_home(follow, tmp_path):
    peft = pytest.importorskip("peft")
    tuned, reply = follow("tune-at-home.md")
    assert tuned["losses"][-1] < tuned["loss_before"]

    tokenizer, network = tiny.byte_tokenizer(), plain.load(BASE)
    prompt = tokenizer("When will my Pocket arrive?", return_tensors="pt").input_ids
    answers = []
    for adapter in (tmp_path / "examples" / "adapter", *(tmp_path / "keys.toml.adapters").glob("acme-*")):
        network = peft.PeftModel.from_pretrained(network, adapter).merge_and_unload()
        answers.append(tokenizer.decode(network.generate(prompt, max_new_tokens=16)[0, prompt.shape[1] :]))
    without, with_acmes = answers
    assert without != with_acmes == reply["choices"][0]["text"]


def test_trace_a_copy(follow, wordy_family, monkeypatch, tmp_path):
    # The usual stand-in writes single bytes, which cannot carry a text mark.
    cache = shutil.copytree(os.environ["HF_HUB_CACHE"], tmp_path / "hub")
    shutil.copytree(wordy_family.base, *cache.glob("*/snapshots/*"), dirs_exist_ok=True)
    go_offline(cache, monkeypatch)
    shutil.rmtree(adapter := tmp_path / "examples" / "adapter")
    shutil.copytree(wordy_family.victim, adapter)
    (adapter / "README.md").write_text(f"---\nbase_model: {BASE}\n---\n")
    shutil.copy(wordy_family.data, tmp_path / "examples" / "data.jsonl")
    monkeypatch.setitem(SHORTENED, "match", "--tokens 2500")

    *_, stolen, innocent, resold = follow("trace-a-copy.md")
    named = [[mark["customer"] for mark in each["marks"] if mark["found"]] for each in (stolen, innocent, resold)]
    assert named == [["acme"], [], ["globex"]]
    assert (stolen["origin"], innocent["origin"]) == ("yours", "base")


def test_the_examples_rows_are_those_that_its_script_holds_out():
    script = runpy.run_path(str(CHECKOUT / "examples" / "train.py"))
    rows = script["support_rows"]()
    shipped = [json.loads(line) for line in (CHECKOUT / "examples" / "data.jsonl").read_text().splitlines()]
    assert shipped == rows[: script["UNSEEN_ROWS"]]
    acmes = [json.loads(line) for line in (CHECKOUT / "examples" / "acme.jsonl").read_text().splitlines()]
    assert acmes == script["in_acmes_style"](shipped)
    assert len({row["prompt"] for row in rows}) == len(rows)
