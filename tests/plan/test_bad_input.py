"""Each bad input ends in one line that names the cause and the fix."""

import errno
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from holdback.core.run import Run
from tests.support.refusals import assert_refused


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder(), tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.gguf", "GGUF file"), ("model.pt", "is a pickle"), ("model.safetensors", "is a file, not a model")],
)
def test_a_file_in_place_of_a_model(command, tmp_path, name, message):
    (tmp_path / name).write_bytes(b"weights")
    assert_refused(command(f"plan {name} --quiet"), message)


def test_an_unknown_model(command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_refused(command("plan nobody/no-such-model --quiet"), "hub did not give it.*Check the name")
    assert_refused(command("plan ./no/such/folder --quiet"), "no folder")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((f"--epsilon {value}", "above 0 and at most 1") for value in ("0", "-1", "1.5", "nan", "inf")),
        ("--epsilon much", "Invalid value for '--epsilon'"),
        ("--samples 0", "--samples is 0"),
        ("--fit-tokens -1", "--fit-tokens is -1"),
        ("--samples 4 --max-samples 8", "--max-samples does nothing with --samples"),
        ("--need hosting", "--need is 'hosting'.*answers, tuning, premises"),
        ("--seeds 0", "--seeds is 0"),
        ("--device tpu", "not a device"),
        ("--device cuda:99", "no device cuda:99"),
        ("--dtype int8", "not a precision"),
        ("--base other --no-base", "contradict"),
        ("--nonesuch", "No such option.*--help"),
        ("--data missing.txt", "missing.txt"),
        ("--data empty.txt", "empty.txt"),
        ("--out empty.txt", "is a file"),
    ],
)
def test_a_bad_flag(command, tiny_folder, tmp_path, flags, message):
    (tmp_path / "empty.txt").write_text(" \n")
    assert_refused(command(f"plan {tiny_folder()} --quiet {flags}"), message)


def test_a_relative_of_another_shape(command, tiny_folder):
    assert_refused(command(f"plan {tiny_folder()} --quiet --base {tiny_folder('gpt2')}"), "same shape.*--base")


def test_a_loss_that_is_not_finite(command, folder):
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.2.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    assert_refused(command(f"plan {folder} --quiet"), "not finite.*NaN", code=3)


def test_a_full_disk_leaves_the_earlier_result_whole(command, folder, tmp_path, monkeypatch):
    line = f"plan {folder} --quiet --samples 2 --max-tokens 16 --fit-tokens 0 --out run"
    assert command(line).code == 0
    before = {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir()}

    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert_refused(command(f"{line} --seed 1"), "disk is full.*Free some space", code=3)
    assert {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before


def test_a_folder_that_is_in_use_or_holds_others_files(command, folder, tmp_path):
    with Run(tmp_path / "run").claimed():
        assert_refused(command(f"plan {folder} --out run"), "Another run")
    (tmp_path / "run" / "result.json").write_text('{"mine": 1}')
    assert_refused(command(f"plan {folder} --out run"), "would be overwritten")
