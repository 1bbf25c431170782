"""Runs that are killed, changed or shared among processes."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import holdback
from holdback.attacks import oracle
from holdback.attacks.attack import ATTACKS
from holdback.attacks.least_squares import LeastSquares
from holdback.core.process_group import ProcessGroup
from holdback.decide.engine import surrogates
from holdback.decide.engine.forecast import memory_by_phase
from holdback.training import trainer
from holdback.training.muon import Muon
from holdback.training.queries import TextSampler
from holdback.training.trainee import Hardware
from holdback.training.trainer import Trainer
from tests.support import forked, tiny
from tests.support.torchrun import repeat_sharded

# The command itself, with a check on each step that the weights are sharded, and a way to be killed.
WATCHED_COMMAND = """
import itertools, os, signal
from torch.distributed.tensor import DTensor
from holdback import cli
from holdback.training import trainer

trainer.LEAST_SECONDS_BETWEEN, trainer.MOST_TIME_SHARE = 0, 0.5
step, count = trainer.Trainer._step, itertools.count(1)

def watched(self, rows):
    if "RANK" in os.environ:
        assert all(isinstance(p, DTensor) and 2 * p.to_local().numel() == p.numel() for p in self._parameters)
    if next(count) == int(os.environ.get("KILL_AT_STEP", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    step(self, rows)

trainer.Trainer._step = watched
cli.main()
"""


def watched_command(result, folder):
    script = folder.parent / "watched.py"
    script.write_text(WATCHED_COMMAND)
    return [script, *result.command.split()[1:], "--out", folder, "--json"]


def divergences(result):
    return [[(p.divergence, p.baseline_divergence) for p in copier.curve] for copier in result.attacks]


def flat(result):
    return [value for curve in divergences(result) for pair in curve for value in pair]


def test_a_run_that_is_stopped_again_and_again_gives_the_same_result(verify, tmp_path, monkeypatch):
    options = {"private": 0, "attacks": "boundary-distil", "learning_rate": None, "budget": 1200}
    steps, queries, step, capture = [], [], Trainer._step, oracle.capture_states

    def watched(self, rows):
        steps.append(rows)
        if stopping and len(steps) % 37 == 0:
            raise KeyboardInterrupt
        step(self, rows)

    monkeypatch.setattr(Trainer, "_step", watched)
    stopping = False
    expected, stopping, stops, result = verify(**options), True, 0, None
    monkeypatch.setattr(oracle, "capture_states", lambda *args: queries.append(args[3]) or capture(*args))
    monkeypatch.setattr(trainer, "LEAST_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(trainer, "MOST_TIME_SHARE", float("inf"))
    while result is None:
        try:
            result = verify(**options, out=tmp_path)
        except KeyboardInterrupt:
            stops += 1

    assert (result, queries) == (expected, [["head"], (0,)])
    assert stops >= 3


def test_a_killed_process_is_resumed(verify, tmp_path):
    options = {"private": 0, "attacks": "finetune"}
    expected = verify(**options)
    assert forked.python(*watched_command(expected, tmp_path / "run"), KILL_AT_STEP="27").returncode == -9
    assert list((tmp_path / "run").rglob("step-*.safetensors"))
    assert flat(verify(**options, out=tmp_path / "run")) == pytest.approx(flat(expected), abs=1e-5)


def test_changed_settings_are_refused_by_name(verify, trained, tmp_path):
    data = shutil.copy(trained.data, tmp_path)
    options = {"private": 0, "attacks": "boundary", "budget": 300, "data": data, "out": tmp_path / "run"}
    first = verify(**options)
    with pytest.raises(holdback.InputError, match=r"--budget \(300 then, 400 now\)"):
        verify(**{**options, "budget": 400})
    with pytest.raises(holdback.InputError, match="the model's weights"):
        verify(trained.base, **options)
    assert verify(**options, recompute=True).attacks == first.attacks
    (tmp_path / "data.jsonl").write_text(trained.data.read_text().replace("Ann", "Ada"))
    with pytest.raises(holdback.InputError, match="the data's content"):
        verify(**options)


def test_work_of_another_version_is_refused_by_name(verify, tmp_path, monkeypatch):
    options = {"private": 0, "attacks": "boundary", "budget": 300, "out": tmp_path}
    result = verify(**options)
    with monkeypatch.context() as patch:
        patch.setattr(ATTACKS["boundary"], "revision", 99)
        with pytest.raises(holdback.InputError, match="version of the attack boundary"):
            verify(**options)

    # Earlier releases stored no revision under this key.
    path = tmp_path / "holdback-state/attacks/identity.json"
    stored = json.loads(path.read_text())
    stored["content"] = {name: value for name, value in stored["content"].items() if name != "revision"}
    path.write_text(json.dumps(stored))
    with pytest.raises(holdback.InputError, match="the version of holdback's attacks"):
        verify(**options)
    assert holdback.load_result(tmp_path) == result


def test_two_processes_shard_the_weights_and_match_one(verify, tmp_path):
    options = {"private": "0,2", "attacks": "boundary-distil,skip,adaptive", "budget": 1200, "micro_batch_tokens": 128}
    expected = verify(**options, save_replicas=True, out=tmp_path / "one")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = [sys.executable, *torchrun, *watched_command(expected, tmp_path / "two")]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=400)

    assert done.stdout, done.stderr
    assert json.loads(done.stdout)["method"]["processes"] == 2
    result = holdback.load_result(tmp_path / "two")
    assert flat(result) == pytest.approx(flat(expected), abs=1e-3)
    assert [copier.verdict for copier in result.attacks] == [copier.verdict for copier in expected.attacks]
    assert (tmp_path / "two" / result.attacks[0].replicas[0] / "model.safetensors").is_file()


def test_two_processes_match_one_with_muon_and_the_closed_form(verify, tmp_path, monkeypatch):
    """A fixed rate would mean AdamW, so the search is cut short instead."""
    stepped, kept, step, solve = [], [], Muon.step, LeastSquares.solve
    monkeypatch.setattr(Muon, "step", lambda self: stepped.append(step(self)))
    monkeypatch.setattr(LeastSquares, "solve", lambda self, rows: solve(self, rows) or kept.extend(self._before))
    monkeypatch.setattr(surrogates, "search_with_probes", lambda *_: 0.01)
    expected = verify(private="0,2", attacks="boundary", budget=1200, learning_rate=None, micro_batch_tokens=128)
    assert stepped
    assert kept

    prelude = "from holdback.decide.engine import surrogates\nsurrogates.search_with_probes = lambda *_: 0.01\n"
    repeat_sharded(expected, tmp_path / "two", prelude, exit_codes=(0, 1))
    result = holdback.load_result(tmp_path / "two")
    assert result.method.processes == 2
    assert flat(result) == pytest.approx(flat(expected), abs=1e-3)


def test_two_processes_share_the_victims_rows_and_the_resilience_scores(trained, tmp_path):
    options = {"private": ["0", "1"], "attacks": "boundary", "budget": 300, "learning_rate": 3e-3, "scoring_rows": 40}
    expected = holdback.sweep(trained.victim, data=trained.data, no_base=True, defence="noise", **options)
    counting = f"""
import os
from holdback.decide.verify import sweep
from holdback.training import fidelity

def counting(function, position):
    def counted(*args, **options):
        with open({str(tmp_path)!r} + f"/{{function.__name__}}-{{os.environ['RANK']}}", "w") as file:
            file.write(str(len(args[position])))
        return function(*args, **options)
    return counted

sweep.score_models = counting(sweep.score_models, 1)
fidelity.capture_states = counting(fidelity.capture_states, 2)
"""
    repeat_sharded(expected, tmp_path / "two", counting, exit_codes=(0, 1))

    for name in ("score_models", "capture_states"):
        shares = [int(path.read_text()) for path in tmp_path.glob(f"{name}-*")]
        assert (len(shares), sum(shares)) == (2, expected.method.scoring_rows)
    result = holdback.load_result(tmp_path / "two")
    for measure in (lambda each: each.score, lambda each: each.defence_cost.divergence):
        assert list(map(measure, result.sets)) == pytest.approx(list(map(measure, expected.sets)), rel=1e-4)
    assert result.victim_loss == pytest.approx(expected.victim_loss, rel=1e-5)
    assert result.frequency_divergence == pytest.approx(expected.frequency_divergence, rel=1e-5)


# Forks share the imports, and each reports what the forecast said and how far its memory grew by the second step.
MEASURED_RANKS = """
import json, os, sys, torch.distributed.fsdp, holdback, holdback.decide.verify.run
from holdback.decide.engine import evaluation
from transformers.models.llama import modeling_llama

def status(name):
    return int(open("/proc/self/status").read().split(name)[1].split()[0]) * 1024

def rank(number, count, port):
    os.environ.update(RANK=str(number), WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    said, forecast = [], evaluation.forecast
    evaluation.forecast = lambda *args: said.append(forecast(*args)) or said[0]
    step, steps = torch.optim.AdamW.step, []
    def stepped(self):
        steps.append(step(self))
        if len(steps) == 2:
            peak = status("VmHWM:") - status("RssFile:") - before
            os.write(1, f"{json.dumps([count, max(said[0].memory.values()), peak])}\\n".encode())
            torch.distributed.barrier()
            os._exit(0)
    torch.optim.AdamW.step = stepped
    holdback.verify(**json.loads(sys.argv[1]), out=f"{sys.argv[2]}/{count}")

before = status("RssAnon:")
for count, port in zip((2, 4), sys.argv[3:]):
    children = []
    for number in range(count):
        if (child := os.fork()) == 0:
            rank(number, count, port)
            os._exit(1)
        children.append(child)
    [os.waitpid(child, 0) for child in children]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_forecast_of_memory_is_near_the_peak_on_two_and_four_processes(trained, tmp_path):
    config = tiny.config_of("llama", hidden_size=512, intermediate_size=1536, num_hidden_layers=8, head_dim=128)
    model = tiny.save(tiny.perturbed(config), tmp_path / "model")
    options = {"model": str(model), "data": str(trained.data), "private": "everything", "budget": 40, "max_tokens": 8}
    options |= {"learning_rate": 1e-4, "scoring_rows": 2, "precision": "float32", "device": "cpu"}
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [str(each.getsockname()[1]) for each in (first, second)]
    # Freed blocks go back to the system at once, so that the peak is what was needed.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536", "GLOO_SOCKET_IFNAME": "lo"}
    words = [sys.executable, "-c", MEASURED_RANKS, json.dumps(options), tmp_path, *ports]
    done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=400)

    figures = [json.loads(line) for line in done.stdout.splitlines()]
    assert [count for count, _, _ in figures] == [2] * 2 + [4] * 4, done.stderr
    assert all(0.5 * said < peak < 1.15 * said for _, said, peak in figures), figures
    assert figures[-1][2] < 0.8 * figures[0][2]


def test_the_docs_arithmetic_for_llama_2_7b_on_eight_cards_is_the_forecasts():
    sizes = {"parameters": 6_738_415_616, "layer_parameters": [202_383_360] * 32, "vocabulary_size": 32_000}
    architecture = SimpleNamespace(**sizes, width=4096, depth=32, dtype=torch.float32)
    victim = SimpleNamespace(architecture=architecture, parts=SimpleNamespace(streams=False), row_limit=int)
    testbed = SimpleNamespace(
        victim=victim,
        hardware=Hardware(ProcessGroup(torch.device("cuda"), size=8), bfloat16=True),
        options=SimpleNamespace(data=SimpleNamespace(max_tokens=512), benchmarks=SimpleNamespace(tasks=("paper",))),
    )
    method = SimpleNamespace(batch_tokens=None, batch_rows=128, scoring_tokens=1500 * 511, sampled_tokens=10**7)
    phases = memory_by_phase(testbed, TextSampler(victim, (), 10**7, 512, 0, bfloat16=True), method)

    page = (Path(__file__).parents[2] / "docs/reproduce.md").read_text()
    said = {phase: re.search(rf"\| {phase.capitalize()} \|.*\| ([\d.]+) \|", page)[1] for phase in phases}
    assert said == {phase: f"{size / 2**30:.1f}" for phase, size in phases.items()}
