"""The whole path of a hardened fine-tune."""

import contextlib
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import holdback
from holdback.training.trainer import Trainer
from tests.deployment import deployed
from tests.support.students import write_keys


def test_harden_check_split_serve_load_and_tune(command, trained, tmp_path):
    def run(line, code=0):
        done = command(f"{line} --device cpu --json --quiet")
        assert done.code == code, done.err or done.out
        return json.loads(done.out)

    shutil.copytree(trained.base, tmp_path / "open-weights")
    layers = "--base open-weights --private 0-1"
    short = "--train-tokens 8000 --epochs 1 --batch-tokens 256 --learning-rate 3e-3 --scoring-rows 20"
    hardened = run(f"harden {trained.victim} {layers} --data {trained.data} {short} --out hard")
    assert (hardened["private_layers"], hardened["gain_kept"] > 0.7) == ([0, 1], True)

    checked = run(f"check hard/model --deployment hosted {layers} --keys {write_keys(tmp_path)}")
    assert (checked["verdict"], checked["verification"]) == ("holds", None)
    assert run(f"split hard/model {layers} --out halves")["base_equality"]["differing"] == 0
    assert "open-weights" in (tmp_path / "halves" / "public" / "README.md").read_text()

    halves, ids = tmp_path / "halves", torch.tensor([[5, 200, 70, 8]])
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "hard" / "model", dtype=torch.float32)
    with deployed.served(halves) as url:
        split = holdback.load(halves / "public", url, device="cpu")
        torch.testing.assert_close(
            split(ids).logits.log_softmax(-1), whole(ids).logits.log_softmax(-1), atol=5e-3, rtol=0
        )
        rows = deployed.write_rows(tmp_path / "task.jsonl")
        customers = run(f"tune halves/public --url {url} --data {rows} --batch-tokens 32 --learning-rate 5e-3")
    assert customers["losses"][-1] < customers["loss_before"] - 1


def test_one_changed_value_sends_check_to_the_attacks(hardened, trained, tmp_path, monkeypatch):
    model = shutil.copytree(hardened[0] / "model", tmp_path / "model")
    flags = {"deployment": "hosted", "private": "0-1", "data": trained.data, "device": "cpu", "budget": 500}
    flags |= {"base": trained.base, "keys": write_keys(tmp_path)}
    assert holdback.check(model, **flags).verdict == "holds"

    tensors = load_file(shard := next(model.glob("*.safetensors")))
    tensors["model.layers.3.mlp.up_proj.weight"][7, 7] += 1e-6
    save_file(tensors, shard, {"format": "pt"})

    def stop(*_):
        raise InterruptedError

    # The attacks have tests of their own. Here it is enough that they begin.
    monkeypatch.setattr(Trainer, "run_to", stop)
    with contextlib.suppress(InterruptedError):
        assert holdback.check(model, **flags).verdict != "holds"
