"""Suspects in the forms in which they circulate."""

import json
import shutil
import sys
from types import SimpleNamespace

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import holdback
from holdback.core.option_groups import LoadOptions
from holdback.model.opening import open_model
from holdback.trace.match.suspect import open_suspect
from tests.support import suspects, tiny
from tests.support.quantisers import FORMATS, Format, write_quantised

SIZES = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 3}
SIZES |= {"num_key_value_heads": 1}


def tuned(network, seed):
    torch.manual_seed(seed)
    for parameter in network.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return network


def write_family(root, kind, **sizes):
    """A base, the owner's model and an innocent sibling."""
    config = tiny.config_of(kind, **sizes)
    return SimpleNamespace(
        base=tiny.save(tiny.perturbed(config), root / "base"),
        mine=tiny.save(tuned(tiny.perturbed(config), 1), root / "mine"),
        sibling=tiny.save(tuned(tiny.perturbed(config), 2), root / "sibling"),
    )


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    found = write_family(tmp_path_factory.mktemp("family"), "llama", **SIZES)
    found.owner = open_model(str(found.mine), LoadOptions())
    return found


def match(family, suspect, **options):
    return holdback.match(family.mine, suspect, base=family.base, **options)


def edited(source, target, change, **config):
    shutil.copytree(source, target)
    tensors = change(load_file(source / "model.safetensors"))
    save_file({name: each.contiguous() for name, each in tensors.items()}, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return target


def write_tensors(path, kind, tensors, depth=2, alpha=None, **options):
    """A GGUF file of tensors that are in llama.cpp's layout already, under transformers' names."""
    writer = gguf.GGUFWriter(path, kind, **options)
    if alpha:
        writer.add_type("adapter")
        writer.add_float32("adapter.lora.alpha", alpha)
    architecture = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.get_tensor_name_map(architecture, depth)
    for name, values in tensors.items():
        own = names.get_name(name, try_suffixes=(".weight", ".bias", ".weight.lora_a", ".weight.lora_b"))
        writer.add_tensor(own, values.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_llama_cpp(tensors):
    """Each head's rows of Q and K are interleaved from its two halves."""
    order = [head + half + row for head in range(0, 96, 32) for row in range(16) for half in (0, 16)]
    turned = [name for name in tensors if ("q_proj" in name or "k_proj" in name) and "lora_a" not in name]
    return tensors | {name: tensors[name][order[: len(tensors[name])]] for name in turned}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantised_folder_reads_back_as_what_it_stands_for(family, tmp_path, kind):
    truth = write_quantised(family.mine, tmp_path / "copy", FORMATS[kind])
    layer = open_suspect(str(tmp_path / "copy"), family.owner).weights.layer(1).state_dict()
    torch.testing.assert_close(layer, {name: truth[f"model.layers.1.{name}"] for name in layer})


@pytest.mark.parametrize("kind", ["fp8 by block", "gptq"])
def test_a_quantised_copy_is_yours_and_a_quantised_sibling_is_not(family, tmp_path, kind):
    for name, wanted in (("mine", "yours"), ("sibling", "base")):
        write_quantised(getattr(family, name), tmp_path / name, FORMATS[kind])
        result = match(family, tmp_path / name)
        assert (result.origin, result.lineage.share_compared) == (wanted, 1)


def test_the_scales_that_awq_moves_between_tensors_are_undone(family, tmp_path):
    def rescale(tensors):
        generator = torch.Generator().manual_seed(0)
        for layer in ("model.layers.0", "model.layers.1"):
            for source, readers in (
                ("input_layernorm", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
                ("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"]),
                ("mlp.up_proj", ["mlp.down_proj"]),
            ):
                before = tensors[f"{layer}.{source}.weight"]
                scales = (0.3 * torch.randn(len(before), generator=generator)).exp()
                before /= scales if before.dim() == 1 else scales[:, None]
                for reader in readers:
                    tensors[f"{layer}.{reader}.weight"] *= scales
        return tensors

    for name, wanted in (("mine", "yours"), ("sibling", "base")):
        scaled = edited(getattr(family, name), tmp_path / f"scaled-{name}", rescale)
        write_quantised(scaled, tmp_path / name, FORMATS["awq"])
        assert match(family, tmp_path / name).origin == wanted


def test_a_quantised_copy_names_its_customer(family, tmp_path):
    holdback.mark(family.mine, customer="ann", kl=0.05, out=tmp_path / "ann")
    write_quantised(tmp_path / "ann" / "model", tmp_path / "copy", FORMATS["gptq"])
    assert [mark.found for mark in match(family, tmp_path / "copy", customer=["ann", "bob"]).marks] == [True, False]


def test_a_format_that_stays_unread_is_refused_with_advice_that_the_owner_can_follow(family, tmp_path):
    config = {"quantization_config": {"quant_method": "exl3"}}
    write_quantised(family.mine, tmp_path / "copy", Format(lambda each: ({"trellis": each.short()}, each), config))
    with pytest.raises(holdback.InputError, match=r"cannot unpack .*trellis.* match its address"):
        match(family, tmp_path / "copy")


def test_a_missing_library_is_named_by_its_extra(family, tmp_path, monkeypatch):
    write_quantised(family.mine, tmp_path / "copy", FORMATS["mlx"])
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    with pytest.raises(holdback.InputError, match="MLX packed needs the 'quantised' extra"):
        match(family, tmp_path / "copy")


def fuse(tensors):
    for layer in ("model.layers.0", "model.layers.1"):
        for fused, parts in (
            ("self_attn.qkv", ["self_attn.q", "self_attn.k", "self_attn.v"]),
            ("mlp.gate_up", ["mlp.gate", "mlp.up"]),
        ):
            pieces = [tensors.pop(f"{layer}.{part}_proj.weight") for part in parts]
            tensors[f"{layer}.{fused}_proj.weight"] = torch.cat(pieces)
    return tensors


def as_phi3(source, target):
    return edited(source, target, fuse, model_type="phi3", architectures=["Phi3ForCausalLM"])


def under_other_names(source, target):
    """Fused, transposed and renamed, for code that only the suspect has."""

    def change(tensors):
        renamed = {name.replace("layers", "blocks").replace("_proj", ""): each for name, each in fuse(tensors).items()}
        return {name: each.t() if "blocks" in name else each for name, each in renamed.items()}

    return edited(source, target, change, model_type="theirs", auto_map={"AutoModelForCausalLM": "code.Model"})


def as_fused_gguf(source, target):
    return write_tensors(target.with_suffix(".gguf"), "phi3", fuse(load_file(source / "model.safetensors")))


@pytest.mark.parametrize("store", [as_phi3, under_other_names, as_fused_gguf])
def test_matrices_are_found_however_they_are_stored(family, tmp_path, store):
    for name, wanted in (("mine", "yours"), ("sibling", "base")):
        result = match(family, store(getattr(family, name), tmp_path / name))
        assert (result.origin, result.lineage.share_found, result.lineage.rearranged >= 10) == (wanted, 1, True)


def test_matrices_that_were_cut_apart_are_found(family, tmp_path):
    mine, base = as_phi3(family.mine, tmp_path / "mine"), as_phi3(family.base, tmp_path / "base")
    result = holdback.match(mine, family.mine, base=base)
    assert (result.origin, result.lineage.share_found, result.lineage.slopes[0].residual) == ("yours", 1, 0)


def test_a_model_that_was_tuned_only_in_its_experts_is_recognised(tmp_path):
    network = tiny.perturbed(tiny.config_of("mixtral", **SIZES))
    base = tiny.save(network, tmp_path / "base")
    for index, layer in enumerate(network.model.layers):
        tuned(layer.mlp.experts, index)
    mine = tiny.save(network, tmp_path / "mine")
    assert [holdback.match(mine, suspect, base=base).origin for suspect in (mine, base)] == ["yours", "base"]


def test_a_suspect_is_not_called_the_base_from_a_few_of_its_matrices(family, tmp_path, command):
    def without_mlps(tensors):
        return {name: each for name, each in tensors.items() if "mlp" not in name}

    suspect = edited(family.base, tmp_path / "part", without_mlps)
    done = command(f"match {family.mine} {suspect} --base {family.base} --out {tmp_path}/run")
    result = holdback.load_result(tmp_path / "run")
    assert (done.code, result.origin, result.origin_code) == (3, None, "too_little_compared")
    assert result.lineage.share_found == pytest.approx((2 * 96 + 2 * 32) / (2 * 96 + 2 * 32 + 3 * 128))
    assert "has a version of 40%" in " ".join(done.out.split())


def test_the_base_beside_an_unmerged_lora_is_not_cleared(family, tmp_path):
    def with_lora(tensors):
        module = "model.layers.0.mlp.up_proj"
        tensors[f"{module}.base_layer.weight"] = tensors.pop(f"{module}.weight")
        return tensors | {f"{module}.lora_A.weight": torch.ones(2, 96), f"{module}.lora_B.weight": torch.ones(128, 2)}

    result = match(family, edited(family.base, tmp_path / "unmerged", with_lora))
    assert (result.origin, result.origin_code) == (None, "more_matrices")


def test_a_copy_whose_matrices_were_scaled_down_is_not_called_the_base(family, tmp_path):
    def shrink(tensors):
        return {name: each / 8 if "_proj" in name else each for name, each in tensors.items()}

    for name, wanted in (("mine", "yours"), ("sibling", "base")):
        assert match(family, edited(getattr(family, name), tmp_path / name, shrink, model_type="own")).origin == wanted


def test_layers_are_paired_up_in_a_fused_copy_that_dropped_one(family, tmp_path):
    def drop_first(tensors):
        kept = {name: each for name, each in fuse(tensors).items() if "layers.0." not in name}
        return {name.replace("layers.1.", "layers.0."): each for name, each in kept.items()}

    result = match(family, edited(family.mine, tmp_path / "copy", drop_first, num_hidden_layers=1))
    assert (result.origin, result.lineage.share_compared) == ("yours", 0.5)


def test_a_copy_that_was_narrowed_is_not_called_unrelated(family, tmp_path):
    narrow = tiny.perturbed(tiny.config_of("llama", **SIZES | {"hidden_size": 48, "head_dim": 32}), seed=5)
    stranger = match(family, tiny.save(narrow, tmp_path / "stranger"))
    own = suspects.load(family.mine).state_dict()
    for name, tensor in narrow.state_dict().items():
        tensor.copy_(own[name][tuple(slice(side) for side in tensor.shape)])
    copy = match(family, tiny.save(narrow, tmp_path / "copy"))
    assert (copy.origin, copy.origin_code, copy.lineage.share_compared) == (None, "other_width", 0)
    assert (stranger.origin, stranger.origin_code) == ("unrelated", "other_width_and_embedding")


def test_a_split_gguf_is_read_from_any_part_and_from_its_folder(family, tmp_path):
    tensors = as_llama_cpp(load_file(family.mine / "model.safetensors"))
    write_tensors(tmp_path / "a.gguf", "llama", tensors, split_max_tensors=8)
    (tmp_path / "mmproj-f16.gguf").touch()
    second = tmp_path / "a-00002-of-00003.gguf"
    assert match(family, tmp_path).origin == "yours"
    assert open_suspect(str(second), family.owner).equals_the_owner()
    second.rename(tmp_path / "b.gguf")
    for name, words in ((".", "holds 2 GGUF models"), ("b.gguf", "one of 3 parts"), ("a-00001-of-00003.gguf", "00002")):
        with pytest.raises(holdback.InputError, match=words):
            open_suspect(str(tmp_path / name), family.owner)


def test_a_gguf_lora_is_applied_to_the_base_and_never_clears_anyone(family, tmp_path):
    def lora(seed):
        network, tensors = suspects.load(family.base).requires_grad_(False), {}
        torch.manual_seed(seed)
        for name, module in network.named_modules():
            if name.endswith(("q_proj", "k_proj", "down_proj")):
                down, up = 0.1 * torch.randn(4, module.in_features), 0.1 * torch.randn(module.out_features, 4)
                tensors |= {f"{name}.weight.lora_a": down, f"{name}.weight.lora_b": up}
                module.weight += 8 / 4 * up @ down
        return network, write_tensors(tmp_path / f"{seed}.gguf", "llama", as_llama_cpp(tensors), alpha=8)

    network, own = lora(1)
    mine = tiny.save(network, tmp_path / "mine")
    result = holdback.match(mine, own, base=family.base)
    assert (result.origin, result.lineage.slopes[0].residual < 1e-4) == ("yours", True)
    other = holdback.match(mine, lora(2)[1], base=family.base)
    assert (other.origin, other.origin_code) == (None, "adapter_base_unknown")
    with pytest.raises(holdback.InputError, match=r"is a LoRA.*--base"):
        holdback.match(mine, own)
    narrow = open_model(str(tiny.save(tiny.perturbed(tiny.config_of("llama")), tmp_path / "narrow")), LoadOptions())
    with pytest.raises(holdback.InputError, match="llama-export-lora"):
        open_suspect(str(own), narrow, [narrow]).weights.layer(0)


def falcon_layout(name, values):
    """Two groups, each of two query heads, a key head and a value head of 8 rows."""
    heads = [0, 1, 4, 5, 2, 6, 3, 7]
    return name, torch.cat([values[8 * head :][:8] for head in heads]) if "query_key_value" in name else values


GGUF_FAMILIES = {
    "falcon": (tiny.config_of("falcon", new_decoder_architecture=True, num_kv_heads=2), falcon_layout),
    "nemotron": (
        transformers.AutoConfig.for_model("nemotron", **tiny.COMMON, **tiny.LLAMA_LIKE),
        lambda name, values: (name, values + name.endswith("norm.weight")),
    ),
    "gemma4": (
        tiny.config_of("gemma4_text"),
        lambda name, values: (name + ".weight" * name.endswith("layer_scalar"), values),
    ),
}


@pytest.mark.parametrize("kind", GGUF_FAMILIES)
def test_what_llama_cpp_does_to_a_family_is_undone(tmp_path, kind):
    config, convert = GGUF_FAMILIES[kind]
    network = tiny.perturbed(config)
    for name, buffer in network.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(0.7)
    owner = open_model(str(tiny.save(network, tmp_path / "mine")), LoadOptions())
    tensors = dict(convert(*each) for each in load_file(tmp_path / "mine" / "model.safetensors").items())
    suspect = open_suspect(str(write_tensors(tmp_path / "a.gguf", kind, tensors, depth=4)), owner)
    torch.testing.assert_close(suspect.weights.layer(1).state_dict(), owner.weights.layer(1).state_dict())


def test_a_gguf_of_a_family_whose_conversion_is_unknown_is_not_taken_for_whole(family, tmp_path):
    file = write_tensors(tmp_path / "a.gguf", "xverse", as_llama_cpp(load_file(family.mine / "model.safetensors")))
    result = match(family, file)
    assert (result.origin, result.lineage.slopes[0].residual) == ("yours", 0)
    assert "Only its matrices and embedding were read" in result.reasons[0]
