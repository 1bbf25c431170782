"""Suspects that hold only part of the owner's work, or hide it, and owners whose ancestors are not all at hand."""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import holdback
from holdback.trace.match import ancestors
from tests.support import suspects, tiny
from tests.support.gguf_files import tiny_llama, write_gguf


def tuned(network, seed, size=0.002, only=""):
    network, generator = copy.deepcopy(network), torch.Generator().manual_seed(seed)
    for name, parameter in network.named_parameters():
        if only in name:
            parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return network


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    config = tiny.config_of("llama", hidden_size=64, intermediate_size=128, tie_word_embeddings=False)
    base = tiny.perturbed(config)
    own = tuned(base, 1)

    def save(network, parent=None, **options):
        folder = tiny.save(network, tmp_path_factory.mktemp("model"), **options)
        if parent:
            (folder / "README.md").write_text(f"---\nbase_model: {parent}\n---\n")
        return folder

    base_folder, own_folder = save(base), save(own)

    def match(suspect, owner=own_folder):
        result = holdback.match(owner, suspect, base=base_folder)
        return result.origin, result.origin_code

    return SimpleNamespace(base=base, own=own, base_folder=base_folder, own_folder=own_folder, save=save, match=match)


def test_a_far_base_does_not_stand_in_for_a_nearer_ancestor_that_is_gone(family):
    near = tuned(family.base, 5, 0.004)
    owner = family.save(tuned(near, 6, 0.0001), parent="./downloads/instruct")
    result = holdback.match(owner, family.save(near), base=family.base_folder)
    assert (result.origin, "./downloads/instruct" in result.origin_reason) == (None, True)
    assert family.match(owner, owner) == ("yours", "exact_copy")


def test_a_model_that_equals_its_parent_does_not_accuse_it(family, monkeypatch):
    mirror = family.save(family.own, parent=family.own_folder)
    assert holdback.match(mirror, family.own_folder).origin_code == "nothing_tuned"
    assert family.match(family.own_folder, mirror) == ("yours", "holds_your_tuning")
    monkeypatch.setattr(ancestors, "ask_if_public", lambda _: "hub-public")
    assert family.match(family.own_folder, mirror) == (None, "nothing_tuned")


@pytest.mark.parametrize("part", ["layers.3.", "layers.0.mlp.up_proj", "embed_tokens", "lm_head"])
def test_the_base_with_one_part_of_your_model_is_not_cleared(family, part):
    suspect = copy.deepcopy(family.base)
    suspect.load_state_dict({k: v for k, v in family.own.state_dict().items() if part in k}, strict=False)
    assert family.match(family.save(suspect)) == (None, "some_matrices_yours")


@pytest.mark.parametrize("share", [0.1, 0.25])
def test_a_light_merge_with_your_model_is_not_cleared(family, share):
    suspect = tuned(family.base, 2)
    for theirs, own in zip(suspect.parameters(), family.own.parameters(), strict=True):
        theirs.data.lerp_(own.data, share)
    assert family.match(family.save(suspect)) == (None, "partly_your_tuning")


def test_a_strangers_tuning_of_every_tensor_is_still_the_base(family):
    assert family.match(family.save(tuned(family.base, 2))) == ("base", "lacks_your_tuning")


def test_a_folder_with_two_models_is_not_cleared_by_one_of_them(family):
    sharded = family.save(family.own, max_shard_size="300KB")
    shutil.copy(family.base_folder / "model.safetensors", sharded)
    with pytest.raises(holdback.InputError, match="two different models"):
        family.match(sharded)
    mixed = family.save(family.base)
    write_gguf(*tiny_llama(), mixed / "other.gguf")
    result = holdback.match(family.own_folder, mixed, base=family.base_folder)
    assert (result.origin, result.origin_code, "other.gguf" in result.reasons[0]) == (None, "other_models", True)


@pytest.mark.parametrize(("source", "wanted"), [("own_folder", "yours"), ("base_folder", "base")])
def test_a_rotation_with_renumbered_tokens_changes_no_answer(family, tmp_path, source, wanted):
    network = suspects.load(suspects.disguised(getattr(family, source), tmp_path / "turned"))
    count = len(tiny.byte_tokenizer())
    order = torch.cat([torch.arange(2), 2 + torch.randperm(count - 2, generator=torch.Generator().manual_seed(0))])
    for end in (network.get_input_embeddings(), network.get_output_embeddings()):
        end.weight.data[:count] = end.weight.data[order]
    folder = family.save(network)
    tokenizer, new_ids = json.loads((folder / "tokenizer.json").read_text()), order.argsort().tolist()
    tokenizer["model"]["vocab"] = {token: new_ids[old] for token, old in tokenizer["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert family.match(folder)[0] == wanted


def test_one_value_that_is_not_a_number_does_not_stop_a_match(family):
    suspect = copy.deepcopy(family.own)
    suspect.model.layers[1].mlp.up_proj.weight.data[0, 0] = float("nan")
    assert family.match(family.save(suspect))[0] in ("yours", None)
    assert holdback.match(family.own_folder, family.save(suspect), no_base=True).origin == "yours"


def test_a_marked_copy_remembers_that_it_has_a_base_without_giving_its_path(family, tmp_path, command):
    holdback.mark(family.save(family.own, parent=family.base_folder), customer="ann", out=tmp_path / "ann")
    assert family.base_folder.name not in (tmp_path / "ann" / "model" / "README.md").read_text()
    done = command(f"split {tmp_path}/ann/model --private 0 --no-base --out {tmp_path}/split")
    assert (done.code, (tmp_path / "split" / "public").exists()) == (1, False)
