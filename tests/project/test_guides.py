"""Every command in the guides, in order, with the exit code that the guide gives it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import holdback
from tests.support import taught
from tests.support.gguf_files import saved_both_ways
from tests.support.llama_server import free_port, needs_llama_cpp, started

DOCS = Path(__file__).parents[2] / "docs"
PYTHIA = "EleutherAI/pythia-14m"
# What makes a command quick, and changes nothing else.
SHORTENED = {
    "plan": "--fit-tokens 0 --seeds 1",
    "harden": "--train-tokens 2000 --epochs 1 --learning-rate 3e-4 --scoring-rows 8",
    "audit": "--rate 1000",
    "check": "--rate 1000",
    "match": "--tokens 512",
    "llama-server": "--offline --threads 1 --ctx-size 1024",
}


@pytest.fixture
def follow(command, monkeypatch, tmp_path):
    """Runs a guide in the test's folder, on free ports. Gives the result of each command that has one."""

    def run(guide):
        text = "".join(re.findall(r"```sh\n(.*?)```", (DOCS / guide).read_text(), re.DOTALL))
        for port in set(re.findall(r"--port (\d+)", text)):
            text = text.replace(port, str(free_port()))
        results = []
        with ExitStack() as servers:
            for line in text.splitlines():
                words, code = shlex.split(line.rstrip("& "), comments=True), re.search(r"# exits (\d)", line)
                words += SHORTENED.get(words[words[0] == "holdback"], "").split()
                if words[0] == "export":
                    name = words[1].partition("=")[0]
                    monkeypatch.setenv(name, subprocess.getoutput(f'{line}; printf %s "${name}"'))
                elif line.endswith("&"):
                    ready = f"http://127.0.0.1:{words[words.index('--port') + 1]}/v1/models"
                    program = [sys.executable, "-m"] * (words[0] == "holdback") + words
                    servers.enter_context(started(program, ready, cwd=tmp_path, env=os.environ))
                else:
                    done = command(shlex.join([*words[1:], "--json"]))
                    assert done.code == (int(code[1]) if code else 0), (line, done.err, done.out[:2000])
                    results.append(json.loads(done.out))
        return results

    return run


def train_lora(texts, folder):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(PYTHIA, pad_token="<|endoftext|>")
    config = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32), config)
    optimiser = torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad], 1e-3)
    for start in range(0, len(texts), 8):
        batch = tokenizer(texts[start : start + 8], padding=True, return_tensors="pt")
        tuned(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    tuned.save_pretrained(folder)


def test_ship_a_fine_tune(follow, tmp_path):
    train_lora(taught.sentences(120), tmp_path / "adapter")
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in taught.sentences(200, 1)))
    plan, split, hardened, hosted, halves, api = follow("ship-a-fine-tune.md")
    assert (plan["relative"], plan["recommendation"]["deployment"]) == (PYTHIA, "hosted")
    assert hardened["gain_kept"] > 0.3
    assert [each["verdict"] for each in (split, hosted, api)] == ["leaks", "holds", "holds"]
    assert halves["base_equality"]["differing"] == 0
    assert holdback.load_result(tmp_path / "runs" / "check").verification is None


@needs_llama_cpp
def test_protect_an_api(follow, tmp_path):
    (tmp_path / "made").mkdir()
    shutil.copy(saved_both_ways(tmp_path / "made", 32).file, tmp_path / "model.gguf")
    assert [result["verdict"] for result in follow("protect-an-api.md")] == ["leaks", "holds"]
    assert 'failures="0" errors="0"' in (tmp_path / "check.xml").read_text()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_trace_a_copy(follow, trained, tmp_path):
    shutil.copytree(trained.victim, tmp_path / "my-model")
    shutil.copytree(trained.base, tmp_path / "base")
    *_, stolen, innocent = follow("trace-a-copy.md")
    assert (stolen["origin"], [mark["customer"] for mark in stolen["marks"] if mark["found"]]) == ("yours", ["acme"])
    assert (innocent["origin"], any(mark["found"] for mark in innocent["marks"])) == ("base", False)
