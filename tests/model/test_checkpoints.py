"""Checkpoints as they are found in the wild: each loads as transformers loads it, or is refused by name."""

import gc
import json
import shutil
import weakref

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from holdback import InputError
from holdback.core.option_groups import LoadOptions
from holdback.model import folders
from holdback.model.opening import open_model
from holdback.model.scoring import score_models
from holdback.model.source import locate
from holdback.model.stitching import StitchedModel
from holdback.model.weights import Checkpoint
from tests.support import plain, tiny

ROWS = tiny.random_rows(4)


def opened(folder, **options):
    return open_model(str(folder), LoadOptions(**{"device": "cpu", **options}))


def losses(folder, **options):
    model = opened(folder, **options)
    (scores,) = score_models([StitchedModel.whole(model.weights)], ROWS, model.parts).values()
    return scores.loss


@pytest.fixture
def edited(tiny_folder, tmp_path):
    """A copy of a tiny checkpoint whose tensors went through `change`."""

    def make(family, change):
        folder = shutil.copytree(tiny_folder(family), tmp_path / family)
        tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
        save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
        return folder

    return make


def without(part):
    return lambda tensors: {name: value for name, value in tensors.items() if part not in name}


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): value for name, value in tensors.items()}


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", renamed("layers.2.", "blocks.2."), "unexpected tensors: model.blocks.2"),
        ("llama", without("lm_head"), "missing tensors: lm_head.weight"),
        ("llama", without("layers.3.mlp.up_proj"), "missing tensors: model.layers.3.mlp.up_proj"),
        ("llama", without("layers.1."), "missing tensors: model.layers.1"),
        ("llama", lambda t: {**t, "model.layers.4.mlp.up_proj.weight": torch.ones(64, 32)}, "unexpected"),
        ("llama", lambda t: {**t, "model.norm.weight": torch.ones(31)}, "wrongly shaped tensors: model.norm"),
        ("llama", lambda t: {**t, "lm_head.weight": t["lm_head.weight"].to(torch.int8)}, "quantised"),
        ("llama", lambda t: {**t, "model.layers.0.mlp.up_proj.lora_A.default.weight": torch.ones(2)}, "LoRA unmerged"),
        ("llama", lambda t: {**t, "module.lm_head.weight": torch.ones(260, 32)}, "unexpected"),
        ("gpt2", lambda t: {**t, "score.weight": torch.ones(2, 32)}, "unexpected tensors: score"),
        ("mixtral", without("layers.1.block_sparse_moe.experts.3."), "wrongly shaped tensors: model.layers.1"),
        ("mixtral", renamed("layers.1.block_sparse_moe.experts", "layers.1.moe.experts"), "unexpected"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_never_filled_at_random(edited, family, change, message):
    with pytest.raises(InputError, match=message):
        opened(edited(family, change))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt2", renamed("transformer.", "")),
        ("gpt2", lambda t: {**t, "transformer.h.0.attn.bias": torch.ones(1, 1, 256, 256)}),
        ("llama", lambda t: {**t, "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}),
        ("gpt_neox", lambda t: {**t, "gpt_neox.layers.0.attention.masked_bias": torch.tensor(-1e9)}),
    ],
    ids=["no prefix", "mask buffer", "rotary buffer", "masked bias"],
)
def test_old_names_and_buffers_are_read_as_transformers_reads_them(edited, tiny_folder, family, change):
    expected = plain.row_losses(plain.load(tiny_folder(family)), ROWS)
    np.testing.assert_allclose(losses(edited(family, change)), expected, rtol=1e-5)


def prefixed(prefix, extra=()):
    return lambda t: {prefix + name: value for name, value in t.items()} | {name: torch.ones(1) for name in extra}


@pytest.mark.parametrize(
    ("family", "change", "note"),
    [
        ("llama", prefixed("_orig_mod."), "_orig_mod.lm_head.weight is read as lm_head.weight"),
        ("mixtral", prefixed("module._orig_mod."), "prefix"),
        ("gpt2", prefixed("base_model.model."), "prefix"),
        ("llama", prefixed("net."), "prefix"),
        ("llama", renamed(".mlp.", "._checkpoint_wrapped_module.mlp."), "prefix"),
        ("gpt2", prefixed("pretrained_model.", ["v_head.summary.bias"]), "left out: v_head.summary.bias"),
        ("llama", prefixed("", ["model.layers.0.mlp._extra_state"]), "left out"),
    ],
)
def test_what_a_training_wrapper_adds_is_taken_off_and_noted(edited, tiny_folder, family, change, note):
    summary = opened(edited(family, change)).summary
    assert summary.fingerprint == opened(tiny_folder(family)).summary.fingerprint
    assert note in summary.notes[-1]


def configure(folder, **fields):
    config = folder / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **fields}))
    return folder


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"tie_word_embeddings": True}, "another head"),
        ({"vocab_size": 250}, "says 250 tokens, but the embedding has 260"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "plain floats"),
    ],
)
def test_the_tensors_overrule_a_stale_config_and_the_copy_agrees(edited, tiny_folder, tmp_path, fields, note):
    model, clean = opened(configure(edited("llama", dict), **fields)), opened(tiny_folder())
    assert model.summary.parameters == clean.summary.parameters
    assert note in model.summary.notes[0]
    folders.write_model(model, tmp_path / "out", model.weights, card="")
    copy = opened(tmp_path / "out").summary
    assert (copy.fingerprint, copy.notes) == (clean.summary.fingerprint, ())


@pytest.mark.parametrize(
    "change",
    [renamed("q_proj.weight", "q_proj.qweight"), lambda t: {k: v.to(torch.float8_e4m3fn) for k, v in t.items()}],
)
def test_quantised_tensors_are_refused_as_that(edited, change):
    with pytest.raises(InputError, match=r"quantised.*float32"):
        opened(configure(edited("llama", change), quantization_config={"quant_method": "gptq"}))


@pytest.mark.parametrize(
    ("header", "origin", "expected"),
    [
        ("base_model:\n- a/b\n- c/d\n- a/b\n- 7", "e/f", ("a/b", "c/d")),
        ("base_model: a/b", None, ("a/b",)),
        ("license: mit", "e/f", ("e/f",)),
        ("base_model: [", "/home/owner/run", ()),
    ],
)
def test_every_base_that_the_files_name_is_given(edited, header, origin, expected):
    folder = configure(edited("llama", dict), _name_or_path=origin)
    (folder / "README.md").write_text(f"---\n{header}\n---\n", encoding="utf-8-sig", newline="\r\n")
    assert locate(str(folder)).bases() == expected


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
PICTURES = {**VISION, "image_size": 8, "patch_size": 4}
MULTIMODAL = {
    "mistral3": ("mistral", {}, {**PICTURES, "model_type": "pixtral", "head_dim": 8}),
    "llava": ("llama", {}, {**PICTURES, "model_type": "clip_vision_model"}),
    "idefics3": ("llama", {}, PICTURES),
    "qwen3_5": (
        "qwen2",
        {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    ),
    "qwen2_5_vl": (
        "qwen2",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}},
        {**VISION, "depth": 4, "num_heads": 2, "out_hidden_size": 32},
    ),
}


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_other_multimodal_models_are_scored_copied_and_adapted_whole(tmp_path, kind):
    family, fields, vision = MULTIMODAL[kind]
    text = {**tiny.COMMON, **tiny.EVERY[family][1], **fields, **({} if fields else {"model_type": family})}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config).eval()
    folder = tiny.save(network, tmp_path / "model")
    (folder / "preprocessor_config.json").write_text('{"size": 8}')
    np.testing.assert_allclose(losses(folder), plain.row_losses(network, ROWS), rtol=1e-5)

    model = opened(folder)
    folders.write_model(model, tmp_path / "out", model.weights, card="")
    assert opened(tmp_path / "out").summary.fingerprint == model.summary.fingerprint
    assert (tmp_path / "out/preprocessor_config.json").read_text() == '{"size": 8}'

    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(str(folder)), lora)
    tuned.save_pretrained(tmp_path / "adapter")
    merged = tiny.save(tuned.merge_and_unload(), tmp_path / "merged")
    assert opened(tmp_path / "adapter").summary.fingerprint == opened(merged).summary.fingerprint


def test_experts_are_read_fused_or_one_by_one(edited, tiny_folder):
    network = plain.load(tiny_folder("mixtral"))
    fused = edited("mixtral", lambda _: {name: value.clone() for name, value in network.state_dict().items()})
    assert (
        load_file(fused / "model.safetensors").keys() != load_file(tiny_folder("mixtral") / "model.safetensors").keys()
    )
    for folder in (fused, tiny_folder("mixtral")):
        np.testing.assert_allclose(losses(folder), plain.row_losses(network, ROWS), rtol=1e-5)


def test_a_multimodal_model_is_scored_by_its_text_layers(tmp_path):
    """Twelve layers, so that 1 and 10 can be confused, and a vision tower of the same depth."""
    text = tiny.config_of("gemma3_text", num_hidden_layers=12, layer_types=["sliding_attention", "full_attention"] * 6)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 12, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text.to_dict(), vision_config={**vision, "image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    folder = tiny.save(tiny.perturbed(config), tmp_path)
    model = opened(folder, stream=True)

    assert (model.architecture.layers_path, model.architecture.depth) == ("model.language_model.layers", 12)
    np.testing.assert_allclose(losses(folder), plain.row_losses(plain.load(folder), ROWS), rtol=1e-5)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_shards_change_neither_the_scores_nor_the_fingerprint(tiny_folder, tmp_path, family):
    tiny.save(plain.load(tiny_folder(family)), tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 4
    np.testing.assert_array_equal(losses(tmp_path, stream=True), losses(tiny_folder(family)))
    assert opened(tmp_path).summary.fingerprint == opened(tiny_folder(family)).summary.fingerprint
    (tmp_path / "model.safetensors.index.json").unlink()
    assert opened(tmp_path).summary.fingerprint == opened(tiny_folder(family)).summary.fingerprint


def test_two_different_sets_of_weights_are_refused_unless_the_config_chooses(tiny_folder, tmp_path):
    tiny.save(plain.load(tiny_folder()), tmp_path, max_shard_size="100KB")
    shutil.copy(tiny_folder() / "model.safetensors", tmp_path)
    first = losses(tmp_path)

    tiny.save(tiny.perturbed(tiny.config_of("llama"), seed=1), tmp_path, max_shard_size="100KB")
    with pytest.raises(InputError, match="two different models"):
        opened(tmp_path)
    configure(tmp_path, transformers_weights="model.safetensors.index.json")
    np.testing.assert_allclose(losses(tmp_path), plain.row_losses(plain.load(tmp_path), ROWS), rtol=1e-5)
    assert not np.allclose(first, losses(tmp_path))


def test_an_old_index_does_not_hide_a_newer_set_of_shards(tiny_folder, tmp_path):
    tiny.save(plain.load(tiny_folder()), tmp_path / "both", max_shard_size="100KB")
    newer = tiny.save(tiny.perturbed(tiny.config_of("llama"), seed=1), tmp_path / "newer", max_shard_size="50KB")
    for shard in newer.glob("model-*"):
        shutil.copy(shard, tmp_path / "both")
    with pytest.raises(InputError, match="two different models"):
        opened(tmp_path / "both")


def test_one_changed_weight_changes_the_fingerprint(edited, tiny_folder):
    def nudge(tensors):
        tensors["model.layers.2.mlp.up_proj.weight"][40, 17] += 1e-3
        return tensors

    assert opened(edited("llama", nudge)).summary.fingerprint != opened(tiny_folder()).summary.fingerprint


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_files_run_in_float32_or_their_own_precision(tiny_folder, tmp_path, dtype):
    tiny.save(plain.load(tiny_folder(), getattr(torch, dtype)), tmp_path)
    np.testing.assert_allclose(losses(tmp_path), plain.row_losses(plain.load(tmp_path), ROWS), rtol=1e-5)
    lowered = plain.row_losses(plain.load(tmp_path, getattr(torch, dtype)), ROWS)
    np.testing.assert_allclose(losses(tmp_path, dtype=dtype), lowered, rtol=5e-3)


def test_a_pickle_is_read_only_with_consent(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="pickle"):
        opened(folder)
    np.testing.assert_array_equal(losses(folder, allow_pickle=True), losses(tiny_folder()))


def test_a_models_own_code_is_not_run_unasked(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    np.testing.assert_array_equal(losses(folder), losses(tiny_folder()))

    (folder / "config.json").write_text(json.dumps({**config, "model_type": "own"}))
    with pytest.raises(InputError, match="--trust-remote-code"):
        opened(folder)
    assert not (tmp_path / "ran").exists()


def test_a_draw_depends_on_its_seed_and_layer_alone(tiny_folder):
    architecture = opened(tiny_folder()).architecture

    def draw(seed, index):
        return architecture.fresh_layer(seed, index).mlp.up_proj.weight

    first, state = draw(0, 1), torch.get_rng_state()
    assert not torch.equal(first, draw(0, 2))
    assert not torch.equal(first, draw(1, 1))
    assert not torch.equal(draw(0, 1), draw(1, 0))
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(99)
    assert torch.equal(first, draw(0, 1))


def test_streaming_holds_one_layer_and_reads_each_once(tiny_folder, monkeypatch):
    model, built, alive, build = opened(tiny_folder(), stream=True), [], [], Checkpoint.layer

    def watched(self, index):
        gc.collect(1)
        alive.append(sum(reference() is not None for reference in built))
        built.append(weakref.ref(layer := build(self, index)))
        return layer

    monkeypatch.setattr(Checkpoint, "layer", watched)
    score_models([StitchedModel.whole(model.weights)], tiny.random_rows(100), model.parts)
    assert alive == [0, 0, 0, 0]


def test_many_rows_score_alike_in_one_pass_or_several(tiny_folder):
    rows, found = tiny.random_rows(400), []
    for model in (opened(tiny_folder(), stream=True), opened(tiny_folder())):
        found += [
            score.loss for score in score_models([StitchedModel.whole(model.weights)], rows, model.parts).values()
        ]
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_accelerator_gives_the_scores_of_the_cpu(tiny_folder, device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"needs a {device} device")
    assert opened(tiny_folder(), device="auto").architecture.device.type == device
    np.testing.assert_allclose(losses(tiny_folder(), device=device, dtype="float32"), losses(tiny_folder()), rtol=1e-4)
