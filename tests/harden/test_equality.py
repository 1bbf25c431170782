"""`compare_with_base` passes a split with no training, so each way to slip a change past it is tried here."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import holdback
from holdback.core.ancestry import Ancestor
from holdback.core.option_groups import LoadOptions
from holdback.decide.policy import ThreatModel, assess
from holdback.defences.hardened import compare_with_base, hardened_prefix
from holdback.model.bases import Base
from holdback.model.opening import open_model
from tests.support import tiny
from tests.support.students import write_keys


def opened(folder, dtype="float32"):
    model = open_model(str(folder), LoadOptions(device="cpu", dtype=dtype))
    return Base.of(model, Ancestor.of(str(folder), "owner", "owner"))


def edited(source, target, change=lambda tensors: None, *, tuned=True, **config):
    """A copy with layer 0 moved, as by hardening, and then with `change` made."""
    shutil.copytree(source, target)
    tensors = {name: value.clone() for name, value in load_file(source / "model.safetensors").items()}
    if tuned:
        tensors[next(name for name in tensors if ".0." in name)] += 0.01
    change(tensors)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return target


def passes(victim, base, private=(0,)):
    fingerprint = victim.summary.fingerprint
    threat = ThreatModel(deployment="hosted", fingerprint=fingerprint, private_layers=private, beyond_answers=True)
    return assess(threat, [], [compare_with_base(victim, base, private)]).verdict == "holds"


def nudge(tensor):
    last = tensor.view(-1)[-1:]
    last.copy_(torch.nextafter(last, last + 1))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mixtral", "gemma4_text", "apertus"])
def test_the_least_change_to_any_published_tensor_fails(tiny_folder, tmp_path, family, monkeypatch):
    base, victim = opened(tiny_folder(family)), opened(edited(tiny_folder(family), tmp_path / "victim"), "bfloat16")
    assert passes(victim, base)
    assert not passes(victim, base, private=(1,))

    files, read = victim.weights.files, victim.weights.files.read
    public = [
        name for name in files.names if not any(f"{kind}.{n}." in name for kind in ("layers", "h") for n in "012")
    ]
    assert len(public) > 10
    for name in public:
        nudge(changed := read([name])[name].clone())
        monkeypatch.setattr(files, "read", lambda names, new={name: changed}: read(names) | new)
        assert not compare_with_base(victim, base, (0, 1, 2)).equal, name


def test_the_same_values_in_a_wider_precision_or_under_other_names_pass(tiny_folder, tmp_path):
    def halved(tensors):
        tensors.update({name.removeprefix("transformer."): tensors.pop(name).half() for name in list(tensors)})

    def widened(tensors):
        tensors.update({name: value.half().float() for name, value in tensors.items()})
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()

    base = opened(edited(tiny_folder("gpt2"), tmp_path / "base", halved, tuned=False))
    assert passes(opened(edited(tiny_folder("gpt2"), tmp_path / "wide", widened, use_cache=False)), base)
    assert not passes(opened(edited(tiny_folder("gpt2"), tmp_path / "finer")), base)
    assert not passes(opened(edited(tiny_folder("gpt2"), tmp_path / "itself", widened, tuned=False)), base)


def test_a_head_that_is_stored_beside_its_tied_embedding_is_compared(tiny_folder, tmp_path):
    def own_head(tensors):
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()
        nudge(tensors["lm_head.weight"])

    victim = opened(edited(tiny_folder("gpt2"), tmp_path / "victim", own_head))
    assert compare_with_base(victim, opened(tiny_folder("gpt2")), (0,)).examples == ("lm_head.weight",)
    assert hardened_prefix(victim, opened(tiny_folder("gpt2"))) is None


def test_added_rows_and_settings_that_change_the_logits_fail(tiny_folder, tmp_path):
    def grown(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.cat([tensors[name], torch.zeros(1, 32)])

    base = opened(tiny_folder())
    assert not passes(opened(edited(tiny_folder(), tmp_path / "grown", grown, vocab_size=tiny.VOCABULARY + 1)), base)
    rope = {"rope_type": "default", "rope_theta": 500.0}
    stretched = opened(edited(tiny_folder(), tmp_path / "rope", rope_parameters=rope))
    assert compare_with_base(stretched, base, (0,)).examples == ("config.json: rope_parameters.rope_theta",)


def test_an_adapter_passes_only_if_it_stays_in_the_private_layers(tiny_folder, tmp_path):
    pytest.importorskip("peft")
    tiny.save_lora(tiny_folder(), tmp_path / "lora", target_modules=["q_proj"], layers_to_transform=[0, 1])
    victim, base = opened(tmp_path / "lora"), opened(tiny_folder())
    assert (passes(victim, base, (0, 1)), passes(victim, base, (0,))) == (True, False)
    assert hardened_prefix(victim, base).private_layers == (0, 1)
    assert hardened_prefix(base, base) is None


@pytest.mark.usefixtures("module_cache")
def test_changed_code_fails(tiny_folder, tmp_path):
    base = edited(tiny_folder(), tmp_path / "base", tuned=False, auto_map={"AutoModel": "network.Own"})
    (base / "network.py").write_text("class Own: pass\n")
    folder = edited(base, tmp_path / "victim")
    victim = open_model(str(folder), LoadOptions(device="cpu", trust_remote_code=True))
    assert passes(victim, opened(base))
    (folder / "network.py").write_text("class Own: trick = 1\n")
    assert not passes(victim, opened(base))


def test_what_the_tokenizer_tells_is_listed(tiny_folder, tmp_path):
    victim, base = opened(edited(tiny_folder(), tmp_path / "victim")), opened(tiny_folder())
    assert compare_with_base(victim, base, (0,)).also_published == ()
    victim.tokenizer.add_tokens(["<tool>"])
    (tokens,) = compare_with_base(victim, base, (0,)).also_published
    assert "1 token" in tokens


def test_a_base_in_a_folder_passes_nothing_until_the_owner_names_it(tiny_folder, tmp_path):
    first = edited(tiny_folder(), tmp_path / "first")
    second = edited(first, tmp_path / "second")
    (first / "README.md").write_text("---\nbase_model: someone/public\n---\n")
    (second / "README.md").write_text(f"---\nbase_model: {first}\n---\n")
    flags = {"deployment": "hosted", "keys": write_keys(tmp_path)}
    result = holdback.check(second, **flags)
    assert (result.verdict, result.verification, "--base" in result.assessment.reason) == ("inconclusive", None, True)
    assert holdback.check(second, base=first, **flags).verdict == "holds"
