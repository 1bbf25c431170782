"""Whose mark a copy carries, and whether it is the model that is being released."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import holdback
from holdback.core.option_groups import BaseOptions, LoadOptions
from holdback.core.progress import SILENT
from holdback.decide.release.copies import examine_copy
from holdback.model.opening import open_model
from holdback.trace.marks import run as marking
from holdback.trace.marks.patterns import Secret
from tests.support import tiny
from tests.support.gguf_files import quantise, write_gguf

SECRET = "0123456789abcdef-only-for-tests"


def marked(model, name, out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOLDBACK_MARK_KEY", SECRET)
        patch.setattr(marking, "CALIBRATION_TOKENS", 128)
        holdback.mark(model, customer=name, out=out)
    return out / "model"


def tensors_in(folder):
    return load_file(next(folder.glob("*.safetensors")))


def changed(source, target, change):
    shutil.copytree(source, target)
    tensors = {name: tensor.clone() for name, tensor in tensors_in(source).items()}
    change(tensors)
    save_file(tensors, next(target.glob("*.safetensors")), {"format": "pt"})
    return target


@pytest.fixture(scope="module")
def copy(trained, tmp_path_factory):
    return marked(trained.victim, "acme", tmp_path_factory.mktemp("acme"))


@pytest.fixture
def examine(trained):
    def run(path, customer="acme", *, model=trained.victim, secret=SECRET):
        owner = open_model(str(model), LoadOptions(dtype="float32", stream=True))
        base = BaseOptions(names=(str(trained.base),))
        found = examine_copy(str(path), customer, owner, ["acme", "globex"], Secret(secret.encode()), base, SILENT)
        return SimpleNamespace(**vars(found), named=[mark.customer for mark in found.marks if mark.found])

    return run


def test_a_copy_names_its_own_customer_whoever_is_given_it(examine, copy):
    for customer in ("acme", "globex"):
        found = examine(copy, customer)
        assert (found.likeness, found.named, found.other_weights) == ("same", ["acme"], ())


def test_the_unmarked_model_and_a_copy_under_another_secret_name_nobody(examine, copy, trained):
    unmarked = examine(trained.victim)
    assert (unmarked.likeness, unmarked.named) == ("same", [])
    assert examine(copy, secret="another-secret-0123456789").named == []


def test_a_copy_that_was_saved_again_in_bfloat16_is_still_the_model(examine, copy, tmp_path):
    found = examine(tiny.save(AutoModelForCausalLM.from_pretrained(copy, dtype=torch.bfloat16), tmp_path))
    assert (found.likeness, found.named) == ("same", ["acme"])


@pytest.mark.parametrize("name", ["model.layers.2.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"])
def test_a_marked_copy_of_an_earlier_version_is_another_model(examine, copy, trained, tmp_path, name):
    def tune(tensors):
        torch.manual_seed(0)
        tensors[name] += 0.02 * tensors[name].square().mean().sqrt() * torch.randn_like(tensors[name])

    found = examine(copy, model=changed(trained.victim, tmp_path / "next", tune))
    assert (found.likeness, found.named) == ("other", ["acme"])


def test_a_copy_with_two_marks_names_both(examine, copy, trained, tmp_path):
    second = tensors_in(marked(trained.victim, "globex", tmp_path / "globex"))
    original = tensors_in(trained.victim)

    def add(tensors):
        for name in tensors:
            tensors[name] += second[name] - original[name]

    assert examine(changed(copy, tmp_path / "both", add)).named == ["acme", "globex"]


def test_unmarked_weights_in_the_same_folder_are_found(examine, copy, trained, tmp_path):
    folder = shutil.copytree(copy, tmp_path / "copy")
    shutil.copytree(trained.victim, folder / "original")
    shutil.copy(trained.victim / "model.safetensors", folder / "notes.txt")
    shutil.make_archive(folder / "backup", "gztar", trained.victim)
    (folder / "linked").symlink_to(trained.victim)
    assert examine(folder).other_weights == ("backup.tar.gz", "linked", "notes.txt", "original/model.safetensors")


def test_what_cannot_be_read_is_reported_and_not_raised(examine, copy, tmp_path):
    folder = shutil.copytree(copy, tmp_path / "copy")
    next(folder.glob("*.safetensors")).write_bytes(b"cut short")
    for path in (folder, tmp_path / "absent"):
        found = examine(path)
        assert (found.likeness, found.marks) == ("unreadable", ())
        assert path.name in found.problem


@pytest.mark.needs("llama.cpp")
def test_a_quantised_copy_counts_only_if_it_holds_the_tuning(examine, copy, trained, tmp_path):
    def quantised(folder, name):
        network, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        return quantise(write_gguf(network, tokenizer, tmp_path / f"{name}.gguf"), "Q8_0")

    found = examine(quantised(copy, "copy"))
    assert (found.likeness, found.named) == ("quantised", ["acme"])
    assert examine(quantised(marked(trained.base, "acme", tmp_path / "base"), "base")).likeness == "other"
