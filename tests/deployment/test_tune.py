"""`tune`, against the same training done on the whole model."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import load_file

import holdback
from holdback import InputError
from holdback.core.run import Run
from holdback.data import load_corpus
from holdback.training.schedule import Schedule, steps_by_tokens
from holdback.training.trainer import Trainer
from tests.deployment import deployed
from tests.deployment.deployed import ACME
from tests.support import plain, torchrun

FLAGS = {"batch_tokens": 128, "learning_rate": 0.01, "device": "cpu"}
IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return deployed.write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl")


def examples_of(data, halves):
    return load_corpus([str(data)], deployed.tokenizer_of(halves), rows=1000, max_tokens=256, seed=0).examples


def answer_loss(network, examples):
    """By transformers' own loss, one unpadded row at a time."""
    total = 0
    for example in examples:
        ids = torch.tensor([example.ids])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < example.answer_start, -100)
        total += network(ids, labels=labels, use_cache=False).loss * (labels != -100).sum()
    return total / sum(len(example.ids) - example.answer_start for example in examples)


def test_tuning_over_http_equals_a_plain_loop_on_the_whole_model(halves, tiny_folder, data, tmp_path, monkeypatch):
    examples, whole = examples_of(data, halves()), plain.load(tiny_folder())
    before = answer_loss(whole, examples[:6]).item()
    rows, parameters = [example.ids for example in examples], list(whole.model.layers[2:].parameters())
    steps = [step for epoch in (0, 1) for step in steps_by_tokens(rows, range(6, 60), 128, f"0/{epoch}")]
    optimiser = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0)
    for number, step in enumerate(steps):
        optimiser.zero_grad()
        answer_loss(whole, [examples[row] for row in step]).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.param_groups[0]["lr"] = Schedule(0.01).rate(number, len(steps))
        optimiser.step()
    monkeypatch.setenv("HOLDBACK_API_KEY", ACME)

    with deployed.served(halves(), keys=deployed.write_keys(tmp_path, 10_000), max_batch=8) as url:
        common = {"data": data, "url": url, "states": tmp_path / "states", **FLAGS}
        result = holdback.tune(halves() / "public", epochs=2, out=tmp_path / "first", **common)
        again = holdback.tune(halves() / "public", lora=2, out=tmp_path / "second", **common)

        assert (result.fetched_tokens, again.fetched_tokens) == (sum(map(len, rows)), 0)
        assert deployed.tokens_left(halves(), url) == 10_000 - result.fetched_tokens
        tuned = holdback.load(tmp_path / "first" / "public", url, device="cpu")
        torch.testing.assert_close(tuned(IDS).logits, whole(IDS).logits, atol=2e-3, rtol=0)
        adapted = peft.PeftModel.from_pretrained(
            holdback.load(halves() / "public", url, device="cpu"), tmp_path / "second" / "adapter"
        )
        assert answer_loss(adapted, examples[:6]).item() == pytest.approx(again.losses[-1], abs=1e-4)
    assert result.loss_before == pytest.approx(before, abs=1e-4)
    assert result.losses[-1] == pytest.approx(answer_loss(whole, examples[:6]).item(), abs=1e-3)
    assert result.losses[-1] < before - 1
    assert "was sent every row of the data" in (tmp_path / "first" / "report.html").read_text()
    assert ACME not in (tmp_path / "first" / "result.json").read_text()


@pytest.mark.parametrize("family", ["gpt2", "gemma4_text", "falcon", "opt_350m", "mixtral", "mamba", "qwen3_next"])
def test_an_adapter_fits_the_whole_model_too(family, halves, tiny_folder, data, tmp_path):
    public, private = halves(family, 2) / "public", halves(family, 2) / "private"

    result = holdback.tune(
        public, private_bundle=private, data=data, rows=30, lora=4, recompute=True, out=tmp_path, **FLAGS
    )

    adapted = peft.PeftModel.from_pretrained(plain.load(tiny_folder(family)), tmp_path / "adapter")
    adapted_layers = {re.search(r"\.(\d+)\.", name)[1] for name in adapted.state_dict() if ".lora_" in name}
    assert adapted_layers == {"2", "3"}
    assert str(public) not in (tmp_path / "adapter" / "adapter_config.json").read_text()
    loss = answer_loss(adapted, examples_of(data, halves(family, 2))[:3]).item()
    assert loss == pytest.approx(result.losses[-1], abs=1e-4)
    assert loss < result.loss_before


def test_a_stopped_run_goes_on_without_its_server(halves, data, tmp_path, monkeypatch):
    def tune(url, name):
        return holdback.tune(halves() / "public", url=url, data=data, epochs=2, lora=2, out=tmp_path / name, **FLAGS)

    step, taken = Trainer._step, []

    def step_or_stop(trainer, rows):
        taken.append(trainer.done)
        if len(taken) == 7:
            raise KeyboardInterrupt
        step(trainer, rows)

    with deployed.served(halves()) as url:
        expected = tune(url, "straight")
        monkeypatch.setattr("holdback.training.trainer.LEAST_SECONDS_BETWEEN", 0)
        monkeypatch.setattr("holdback.training.trainer.MOST_TIME_SHARE", 1e9)
        monkeypatch.setattr(Trainer, "_step", step_or_stop)
        with pytest.raises(KeyboardInterrupt):
            tune(url, "stopped")
    assert not (tmp_path / "stopped" / "adapter").exists()

    resumed = tune(url, "stopped")

    assert taken[6:8] == [6, 6]
    assert (resumed.loss_before, resumed.losses) == (expected.loss_before, expected.losses)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_run_that_stopped_after_its_weights_only_writes_its_result(lora, halves, data, tmp_path, monkeypatch):
    def tune(**more):
        flags = {"private_bundle": halves() / "private", "data": data, "lora": lora, **FLAGS, **more}
        return holdback.tune(halves() / "public", out=tmp_path, **flags)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "write_result", None)
        with pytest.raises(TypeError):
            tune()
    monkeypatch.setattr(Trainer, "_step", None)

    with pytest.raises(InputError, match=r"finished weights.*Use them"):
        tune(epochs=2)
    result = tune()
    assert result == holdback.load_result(tmp_path)
    assert (result.tuned.folder, result.losses[-1] < result.loss_before) == ("adapter" if lora else "public", True)


def test_two_processes_match_one_and_fetch_once(halves, url, data, tmp_path):
    expected = holdback.tune(halves() / "public", url=url, data=data, lora=2, out=tmp_path / "one", **FLAGS)

    torchrun.repeat_sharded(expected, tmp_path / "two")

    result = holdback.load_result(tmp_path / "two")
    assert (result.losses, result.fetched_tokens) == (pytest.approx(expected.losses, 1e-4), expected.fetched_tokens)
    ours, theirs = (load_file(next((tmp_path / run).glob("*/*.safetensors"))) for run in ("two", "one"))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("lora", "rate"), [(None, 1e-4), (2, 1.5e-3)])
def test_the_default_learning_rate(lora, rate, halves, data, tmp_path):
    public, private = halves() / "public", halves() / "private"

    result = holdback.tune(public, private_bundle=private, data=data, lora=lora, device="cpu", out=tmp_path)

    assert result.learning_rate == rate
    assert result.losses[-1] < result.loss_before


def test_the_command(command, halves, data, tmp_path):
    line = f"tune {halves()}/public --private-bundle {halves()}/private --data {data} --device cpu --out tuned"

    done = command(f"{line} --epochs 2 --batch-tokens 128 --learning-rate 0.01 --precision bfloat16")

    assert done.code == 0, done.err
    assert "The held-out loss fell" in done.out
    assert "Loss by epoch" in (tmp_path / "tuned" / "report.html").read_text()
    assert json.loads((tmp_path / "tuned" / "public" / "holdback.json").read_text())["tuned"]
    assert "never overwritten" in command(line).err


@pytest.mark.parametrize(
    ("server", "message"), [({"quota": 100}, "quota has 100 left"), ({"max_length": 8}, "Add --max-tokens 8")]
)
def test_nothing_is_spent_on_data_that_does_not_fit(server, message, halves, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOLDBACK_API_KEY", ACME)
    keys = deployed.write_keys(tmp_path, quota := server.get("quota", 10_000))
    with deployed.served(halves(), keys=keys, max_length=server.get("max_length", 100)) as url:
        with pytest.raises(InputError, match=message):
            holdback.tune(halves() / "public", url=url, data=data, out=tmp_path / "out", **FLAGS)

        assert deployed.tokens_left(halves(), url) == quota


def test_what_cannot_be_tuned_is_refused(halves, data, tmp_path):
    public, private = halves() / "public", halves() / "private"
    for message, arguments in {
        "nothing to tune on": {"private_bundle": private},
        "named once": {"data": data},
        "different splits": {"data": data, "private_bundle": halves("qwen2", 2) / "private"},
        "no user name": {"data": data, "url": "http://user:secret@127.0.0.1:1"},
        "one usable row": {"data": deployed.write_rows(tmp_path / "one.jsonl", 1), "private_bundle": private},
    }.items():
        with pytest.raises(InputError, match=message):
            holdback.tune(public, out=tmp_path / "out", **arguments)
