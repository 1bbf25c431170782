"""`mark` when it is killed, and when it is given a copy that has a mark."""

import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from scipy import stats

import holdback
from holdback.core.option_groups import LoadOptions
from holdback.model.opening import open_model
from holdback.model.weights import Checkpoint
from holdback.trace.marks.patterns import Secret
from holdback.trace.marks.stamps import StampedTensors, has_stamp
from holdback.trace.options import SECRET_VARIABLE
from tests.support import forked, suspects, tiny

# Each fork is killed just before one more of the renames by which files and folders appear, until one gets through.
KILLED = """
import itertools, os, signal, sys
import holdback, holdback.trace.marks.run, holdback.core.rendering
from transformers import AutoTokenizer, LlamaForCausalLM

model, data, root = sys.argv[1:]
for fatal in itertools.count():
    if child := os.fork():
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            break
        continue
    calls = itertools.count()

    def hook(event, arguments):
        appears = event == "os.rename" and str(arguments[1]).startswith(root) and ".partial/" not in str(arguments[1])
        if appears and next(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    holdback.mark(model, customer="ann", data=data, out=f"{root}/{fatal}", device="cpu")
    os._exit(0)
"""


def stored(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def found(model, suspect):
    marks = holdback.match(model, suspect, customer=["ann", "bob"], tokens=256).marks
    return [mark.customer for mark in marks if mark.found]


@pytest.mark.skipif(not hasattr(os, "fork") or not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
def test_killed_at_any_point_it_leaves_no_copy_without_a_record_and_resumes(trained, copies, tmp_path):
    done = forked.python("-c", KILLED, trained.victim, trained.data, tmp_path)
    assert done.returncode == 0, done.stderr
    wanted, states = stored(copies.ann), set()
    for out in tmp_path.iterdir():
        states.add(tuple(name for name in ("result.json", "model", "report.html") if (out / name).exists()))
        result = holdback.mark(trained.victim, customer="ann", data=trained.data, out=out, device="cpu")
        assert holdback.load_result(out) == result
        torch.testing.assert_close(stored(out / "model"), wanted, rtol=1e-4, atol=1e-5)
        assert {path.name for path in out.glob("[!.]*")} == {"result.json", "model", "report.html"}
    assert states == {(), ("result.json",), ("result.json", "model"), ("result.json", "model", "report.html")}


@pytest.mark.parametrize("other", ["secret", "weights", "copy", "budget"])
def test_a_finished_copy_is_not_taken_for_that_of_another_run(trained, copies, tmp_path, monkeypatch, other):
    model, out, flags = tmp_path / "mine", tmp_path / "out", {"customer": "ann", "data": trained.data}
    shutil.copytree(trained.victim, model)
    first = holdback.mark(model, out=out, **flags)
    if other == "secret":
        monkeypatch.setenv(SECRET_VARIABLE, "another secret of some length")
    elif other == "weights":
        shutil.copytree(trained.base, model, dirs_exist_ok=True)
    elif other == "copy":
        shutil.copytree(copies.bob, out / "model", dirs_exist_ok=True)
    else:
        flags["kl"] = 0.001
    with pytest.raises(holdback.InputError, match="never overwritten"):
        holdback.mark(model, out=out, **flags)
    assert holdback.load_result(out) == first


@pytest.mark.parametrize("precision", [torch.float32, torch.float16, torch.bfloat16])
def test_a_copy_that_was_saved_elsewhere_gets_no_second_mark(copies, changed, tmp_path, precision):
    moved = changed(copies.ann, lambda network: network.to(precision))
    with pytest.raises(holdback.InputError, match="has a customer's mark already"):
        holdback.mark(moved, customer="bob", out=tmp_path)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_a_copy_of_a_coarse_model_is_known_too(trained, changed, tmp_path, precision):
    coarse = changed(trained.victim, lambda network: network.to(precision))
    holdback.mark(coarse, customer="ann", data=trained.data, out=tmp_path / "first")
    (tmp_path / "first" / "model").rename(tmp_path / "moved")
    with pytest.raises(holdback.InputError, match="has a customer's mark already"):
        holdback.mark(tmp_path / "moved", customer="bob", out=tmp_path / "second")


def test_an_adapter_on_a_marked_copy_gets_no_second_mark(copies, tmp_path):
    shutil.copytree(copies.ann, tmp_path / "moved")
    tiny.save_lora(tmp_path / "moved", tmp_path / "adapter", target_modules="all-linear")
    with pytest.raises(holdback.InputError, match="moved has a customer's mark already"):
        holdback.mark(tmp_path / "adapter", customer="bob", out=tmp_path / "out")


def test_only_the_secret_shows_the_stamp(trained, copies):
    copy, own = (open_model(str(each), LoadOptions()).weights for each in (copies.ann, trained.victim))
    assert (has_stamp(copy, Secret.from_environment()), has_stamp(own, Secret.from_environment())) == (True, False)
    assert not any(has_stamp(copy, Secret(b"guess %d" % number)) for number in range(50))
    for name, matrix in stored(copies.ann).items():
        if matrix.ndim == 2 and ".layers." in name:
            finer_bits = (matrix.view(torch.int32) & 0xFFFF).flatten()
            assert int((finer_bits == 0).sum()) < 4, name
            odd = int((matrix.bfloat16().view(torch.int16) & 1).sum())
            assert stats.binomtest(odd, matrix.numel()).pvalue > 1e-4, name


def test_the_stamp_moves_few_weights_by_little_and_no_zero(trained, changed):
    weights = open_model(str(changed(trained.victim, suspects.prune)), LoadOptions()).weights
    secret = Secret.from_environment()
    stamped = StampedTensors(weights.files, weights, secret)
    before, after = (torch.cat([each[name].flatten() for name in each.names]) for each in (weights.files, stamped))
    assert 20 < int((before != after).sum()) < 160
    assert ((after - before).abs() <= before.abs() / 127).all()
    assert has_stamp(Checkpoint(weights.architecture, stamped), secret)


def test_erasing_the_stamp_leaves_the_mark(trained, copies, changed):
    def clear_last_bits(network):
        for matrix in suspects.matrices(network):
            matrix.copy_((matrix.bfloat16().view(torch.int16) & ~1).view(torch.bfloat16))

    erased = changed(copies.ann, clear_last_bits)
    assert not has_stamp(open_model(str(erased), LoadOptions()).weights, Secret.from_environment())
    assert found(trained.victim, erased) == ["ann"]


def test_a_lora_that_is_cut_back_to_its_rank_is_still_traced_as_mark_says(trained, changed, command, tmp_path):
    tiny.save_lora(trained.base, tmp_path / "adapter", target_modules="all-linear")
    done = command(f"mark adapter --customer ann --data {trained.data} --out out")
    assert "A LoRA's mark was still found" in " ".join(done.out.split())

    def cut_back(network):
        for own, public in zip(suspects.matrices(network), suspects.matrices(suspects.load(trained.base)), strict=True):
            left, scales, right = torch.linalg.svd(own - public, full_matrices=False)
            own.copy_(public + left[:, :4] * scales[:4] @ right[:4])

    assert found(tmp_path / "adapter", changed(tmp_path / "out" / "model", cut_back)) == ["ann"]


def test_an_adapter_whose_own_base_is_gone_is_applied_to_the_one_given(trained, command, tmp_path):
    shutil.copytree(trained.base, tmp_path / "gone")
    tiny.save_lora(tmp_path / "gone", tmp_path / "adapter")
    (tmp_path / "gone").rename(tmp_path / "base")
    done = command(f"mark adapter --base base --customer ann --data {trained.data} --out out")
    assert (done.code, "holdback match adapter SUSPECT --base base --customer ann" in done.out) == (0, True)


def test_a_copy_is_recorded_in_the_keys_file_and_traced_from_it(trained, command, monkeypatch, tmp_path):
    monkeypatch.delenv(SECRET_VARIABLE)
    assert command("customer add bob --keys ours.toml").code == 0
    assert command(f"mark {trained.victim} --data {trained.data} --customer ann --keys ours.toml --out ann").code == 0
    result = holdback.match(trained.victim, tmp_path / "ann" / "model", keys="ours.toml")
    assert {mark.customer: mark.found for mark in result.marks} == {"ann": True, "bob": False}

    monkeypatch.setenv(SECRET_VARIABLE, "another secret of some length")
    with pytest.raises(holdback.InputError, match="is not the secret in"):
        holdback.match(trained.victim, tmp_path / "ann" / "model", keys="ours.toml")
