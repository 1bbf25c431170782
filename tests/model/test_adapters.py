"""An adapter is the model that PEFT runs, and has the tensors that PEFT's merge saves."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from holdback import InputError
from holdback.core.option_groups import LoadOptions
from holdback.model import folders
from holdback.model.opening import open_base, open_model
from holdback.model.source import NeedsConsentError
from holdback.model.stitching import StitchedModel, assemble
from tests.support import plain, tiny

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

IDS = torch.tensor([[5, 257, 3, 259, 77, 9]])
ALL, ENDS, QV = "all-linear", ["embed_tokens", "lm_head"], ["q_proj", "v_proj"]
EXPERTS = ["experts.down_proj", "experts.gate_up_proj"]


def opened(folder, **options):
    return open_model(str(folder), LoadOptions(device="cpu", **options))


@torch.no_grad()
def logits(model):
    return assemble(StitchedModel.whole(model.weights))(IDS).logits


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


# name: (family, LoraConfig's fields, tokens added)
VARIANTS = {
    "plain": ("llama", {"target_modules": ALL}, 0),
    "rslora and patterns": (
        "llama",
        {
            "target_modules": QV,
            "use_rslora": True,
            "rank_pattern": {"layers.1.self_attn.q_proj": 2},
            "alpha_pattern": {"v_proj": 3},
            "layers_to_transform": [1, 3],
        },
        0,
    ),
    "patterns of modules": ("llama", {"target_modules": r".*\.[12]\..*_proj", "exclude_modules": ["k_proj"]}, 0),
    "dora": ("llama", {"target_modules": [*QV, *ENDS], "use_dora": True}, 0),
    "conv1d": ("gpt2", {"target_modules": ALL, "fan_in_fan_out": True, "bias": "all"}, 0),
    "conv1d dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "bias": "lora_only"}, 0),
    "lora bias": ("gpt_neox", {"target_modules": ALL, "lora_bias": True}, 0),
    "saved modules": ("llama", {"target_modules": QV, "modules_to_save": [*ENDS, "input_layernorm"]}, 5),
    "saved tied modules": ("gemma2", {"target_modules": QV, "modules_to_save": ENDS}, 5),
    "saved tied embedding": ("gemma2", {"target_modules": QV, "modules_to_save": ENDS[:1]}, 0),
    "kept tied": ("gemma2", {"target_modules": QV, "modules_to_save": ENDS[:1], "ensure_weight_tying": True}, 0),
    "resized": ("llama", {"target_modules": QV}, 5),
    "resized targets": ("llama", {"target_modules": ENDS}, 5),
    "tokens": ("llama", {"target_modules": QV, "trainable_token_indices": {"embed_tokens": [3, 261]}}, 5),
    "tied tokens": ("gemma2", {"target_modules": QV, "trainable_token_indices": [257, 3]}, 0),
    "stacked experts": ("qwen3_moe", {"target_modules": QV, "target_parameters": [*EXPERTS, "gate.weight"]}, 0),
    "experts by their old names": ("mixtral", {"target_modules": ["w1", "w2", "w3"]}, 0),
    "parameters of a square conv1d": ("gpt2", {"target_modules": [], "target_parameters": ["attn.c_proj.weight"]}, 0),
    "velora": ("llama", {"target_modules": QV, "velora_config": {"num_groups": 4}}, 0),
    "saved experts": ("mixtral", {"target_modules": QV, "modules_to_save": ["layers.1.mlp.experts"]}, 0),
    "transposed experts": ("gpt_oss", {"target_modules": QV, "target_parameters": EXPERTS}, 0),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_adapter_is_its_merged_model(tiny_folder, tmp_path, variant):
    family, fields, added = VARIANTS[variant]
    tuned = tiny.save_lora(tiny_folder(family), tmp_path / "adapter", added_tokens=added, **fields)
    model = opened(tmp_path / "adapter", stream=True)

    torch.testing.assert_close(logits(model), tuned(IDS).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits(model)[..., :260], logits(opened(tiny_folder(family))), atol=1e-2)
    merged = opened(tiny.save(tuned.merge_and_unload(), tmp_path / "merged"))
    assert model.weights.files.names == merged.weights.files.names
    assert model.summary.fingerprint == merged.summary.fingerprint
    assert model.summary.parameters == merged.summary.parameters
    assert model.source.bases() == (str(tiny_folder(family)),)


@pytest.mark.parametrize(
    ("fields", "noted"),
    [
        ({"target_modules": ["lm_head"]}, True),
        ({"target_modules": ENDS}, True),
        ({"target_modules": ENDS[:1], "use_dora": True}, True),
        ({"target_modules": ENDS, "use_dora": True}, True),
        ({"target_modules": ENDS[:1], "ensure_weight_tying": True}, False),
    ],
)
def test_lora_on_a_tied_head_is_read_as_it_runs(tiny_folder, tmp_path, fields, noted):
    tuned = tiny.save_lora(tiny_folder("cohere"), tmp_path / "adapter", **fields)
    model = opened(tmp_path / "adapter")
    torch.testing.assert_close(logits(model), tuned(IDS).logits, atol=1e-4, rtol=1e-4)
    assert any("kept apart" in note for note in model.summary.notes) == noted

    folders.write_model(model, tmp_path / "out", folders.stream(model.weights.files), card="")
    torch.testing.assert_close(plain.load(tmp_path / "out")(IDS).logits, logits(model))


def test_a_half_precision_base_with_old_names_does_not_round_the_adapter(tiny_folder, tmp_path):
    base = tiny.save(plain.load(tiny_folder("gpt2"), torch.bfloat16), tmp_path / "base")
    old = {k.removeprefix("transformer."): v.clone() for k, v in load_file(base / "model.safetensors").items()}
    save_file({**old, "h.0.attn.bias": torch.ones(1, 1, 4, 4)}, base / "model.safetensors", {"format": "pt"})
    tuned = tiny.save_lora(base, tmp_path / "adapter", target_modules=ALL)
    merged = tiny.save(tuned.merge_and_unload(), tmp_path / "merged")
    assert opened(tmp_path / "adapter").summary.fingerprint == opened(merged).summary.fingerprint


@pytest.fixture
def adapter(tiny_folder, tmp_path):
    tiny.save_lora(tiny_folder(), tmp_path / "adapter", target_modules=QV)
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "kind IA3.*merge_and_unload"),
        ({"peft_type": "PREFIX_TUNING"}, "kind PREFIX_TUNING.*changes no weight"),
        ({"task_type": "SEQ_CLS"}, "task SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4, which also changes the base"),
        ({"alora_invocation_tokens": [4]}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 4]]}, "replicated layers"),
        ({"use_future": True}, r"unknown variant of LoRA \(use_future\)"),
        ({"r": 16}, "has rank 4"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "v_proj has a LoRA, and is not among its target_modules"),
        ({"target_modules": ".*q_proj"}, "v_proj has a LoRA, and is not among"),
        ({"layers_to_transform": [0]}, "layers.1.* has a LoRA, and is not among"),
        ({"exclude_modules": ["2.self_attn.q_proj"]}, "layers.2.* has a LoRA, and is not among"),
        ({"exclude_modules": ".*3.*"}, "layers.3.* has a LoRA, and is not among"),
        ({"lora_bias": True}, "adds a bias .* to modules that have none"),
        ({"target_modules": "("}, "adapter_config.json .* is not valid"),
        ({"lora_alpha": "big"}, "adapter_config.json .* is not valid"),
        ({"rank_pattern": {"(": 2}}, "adapter_config.json .* is not valid"),
        ({"base_model_name_or_path": "/gone/base"}, "no folder '/gone/base'.*--base"),
        ({"base_model_name_or_path": None}, "it names none"),
    ],
)
def test_other_adapters_are_refused_by_name(adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        opened(adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if "1.self_attn.q_proj.lora_B" not in k}, "only one of"),
        (lambda t: {k.replace("layers.3", "layers.4"): v for k, v in t.items()}, "has no model.layers.4"),
        (lambda t: {k: v[:, :9].clone() if "lora_A" in k else v for k, v in t.items()}, r"by \[\d+, 9\]"),
        (lambda t: {k: v.flatten()[:0] for k, v in t.items()}, "have shapes"),
        (lambda t: {}, "holds no tensors"),
    ],
)
def test_no_tensor_of_an_adapter_is_passed_over(adapter, change, message):
    path = adapter / "adapter_model.safetensors"
    save_file(change({k: v.clone() for k, v in load_file(path).items()}), path)
    with pytest.raises(InputError, match=message):
        opened(adapter)


def test_a_base_is_found_nearby_or_taken_from_the_user(adapter, tiny_folder, tmp_path):
    expected = opened(adapter).summary.fingerprint
    (adapter / "README.md").unlink()
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="./models/base")
    model = opened(adapter, fallback_base=str(tiny_folder()))
    assert model.summary.fingerprint == expected
    assert "its own base cannot be used" in model.summary.notes[0]

    shutil.copytree(tiny_folder(), tmp_path / "models/base")
    model = opened(adapter, fallback_base=str(tiny_folder("qwen2")))
    assert (model.summary.fingerprint, model.summary.notes) == (expected, ())
    assert model.source.bases() == (str(tmp_path / "models/base"),)


def test_a_variant_that_peft_merges_into_another_model_is_refused(tiny_folder, tmp_path):
    tiny.save_lora(tiny_folder("gemma2"), tmp_path, target_modules=["lm_head"], trainable_token_indices=[3, 5])
    with pytest.raises(InputError, match="gives other logits than the adapter"):
        opened(tmp_path)


@pytest.mark.parametrize(("family", "targets"), [("cohere", ENDS[:1]), ("gemma2", ENDS)])
def test_dora_on_an_embedding_that_is_kept_tied_runs_as_in_peft(tiny_folder, tmp_path, family, targets):
    tiny.save_lora(tiny_folder(family), tmp_path, target_modules=targets, use_dora=True, ensure_weight_tying=True)
    tuned = peft.PeftModel.from_pretrained(plain.load(tiny_folder(family)), tmp_path)
    torch.testing.assert_close(logits(opened(tmp_path)), tuned(IDS).logits, atol=1e-4, rtol=1e-4)


def test_a_plain_lora_needs_no_peft_and_a_variant_says_that_it_does(tiny_folder, tmp_path, monkeypatch):
    fields = {"target_modules": [*QV, "lm_head"], "modules_to_save": ["embed_tokens"], "use_rslora": True}
    tuned = tiny.save_lora(tiny_folder("gemma2"), tmp_path / "plain", added_tokens=2, **fields)
    tiny.save_lora(tiny_folder(), tmp_path / "dora", target_modules=QV, use_dora=True)
    monkeypatch.setitem(sys.modules, "peft", None)
    torch.testing.assert_close(logits(opened(tmp_path / "plain")), tuned(IDS).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match=r"more than a plain LoRA \(use_dora\), so it needs the 'lora' extra"):
        opened(tmp_path / "dora")


def test_added_tokens_whose_rows_were_not_saved_are_never_drawn_at_random(tiny_folder, tmp_path):
    tuned = tiny.save_lora(tiny_folder(), tmp_path / "all", added_tokens=2, trainable_token_indices=[261])
    tuned.save_pretrained(tmp_path / "some", save_embedding_layers=False)
    with pytest.raises(InputError, match="rows not saved"):
        opened(tmp_path / "some")


@pytest.fixture
def mlx_adapter(tiny_folder, tmp_path):
    """The folder that mlx_lm.lora would write, and the same LoRA in PEFT."""
    tuned = tiny.save_lora(tiny_folder(), tmp_path / "peft", target_modules=QV, layers_to_transform=[2, 3])
    tensors = {
        key.removeprefix("base_model.model.").removesuffix(".weight").lower(): matrix.T.contiguous()
        for key, matrix in load_file(tmp_path / "peft/adapter_model.safetensors").items()
    }
    (folder := tmp_path / "mlx").mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    save_file(tensors, folder / "0000100_adapters.safetensors")
    config = {"model": str(tiny_folder()), "fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 1.5}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder, tuned


def test_an_mlx_lora_is_read_with_the_base_that_it_names(mlx_adapter, tiny_folder):
    folder, tuned = mlx_adapter
    model = opened(folder)
    torch.testing.assert_close(logits(model), tuned(IDS).logits, atol=1e-4, rtol=1e-4)
    assert model.source.adapter_base() == str(tiny_folder())


@pytest.mark.parametrize(
    "changes", [{"fine_tune_type": "dora"}, {"fine_tune_type": "full"}, {"lora_parameters": {"rank": 4}}]
)
def test_other_mlx_fine_tunes_are_sent_to_mlxs_own_merge(mlx_adapter, changes):
    edit_json(mlx_adapter[0] / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=r"MLX.*mlx_lm\.fuse"):
        opened(mlx_adapter[0])


def test_an_adapter_beside_its_bases_weights_is_applied(adapter, tiny_folder):
    expected = opened(adapter).summary.fingerprint
    shutil.copytree(tiny_folder(), adapter, dirs_exist_ok=True)
    model = opened(adapter)
    assert model.summary.fingerprint == expected
    torch.testing.assert_close(logits(model), plain.load(adapter)(IDS).logits, atol=1e-4, rtol=1e-4)
    beneath = open_base(model, str(adapter), named_by_user=False)
    assert beneath.summary.fingerprint == opened(tiny_folder()).summary.fingerprint


@pytest.mark.parametrize("merged", [False, True])
def test_an_adapter_that_names_its_own_folder_is_applied_once(tiny_folder, tmp_path, merged):
    base, folder = tiny_folder(), tmp_path / "both"
    tuned = tiny.save_lora(base, folder, target_modules=QV)
    expected = tuned(IDS).logits
    weights = tiny.save(tuned.merge_and_unload(), tmp_path / "merged") if merged else base
    shutil.copytree(weights, folder, dirs_exist_ok=True)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(folder))
    (folder / "README.md").write_text(f"---\nbase_model: {folder}\n---\n")
    with pytest.raises(InputError, match=r"cannot tell if it is merged.*same folder"):
        opened(folder)
    torch.testing.assert_close(logits(opened(folder, fallback_base=str(base))), expected, atol=1e-4, rtol=1e-4)
    (folder / "README.md").write_text(f"---\nbase_model: {base}\n---\n")
    torch.testing.assert_close(logits(opened(folder)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "fields", "dtype", "noise"),
    [
        ("llama", {}, torch.float32, 0),
        ("llama", {"lora_alpha": 0.02}, torch.bfloat16, 0),
        ("llama", {}, torch.float16, 0.02),
        ("llama", {"use_dora": True}, torch.float32, 0),
        ("gpt2", {"added_tokens": 3}, torch.float32, 0),
    ],
    ids=["exact", "rounded", "into a quantised base", "dora", "resized"],
)
def test_an_adapter_beside_its_merge_is_not_applied_again(tiny_folder, tmp_path, family, fields, dtype, noise):
    merged = tiny.save_lora(tiny_folder(family), tmp_path / "both", **fields).merge_and_unload()
    for parameter in merged.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    shutil.copytree(tiny.save(merged.to(dtype), tmp_path / "merged"), tmp_path / "both", dirs_exist_ok=True)
    expected = opened(tmp_path / "merged").summary.fingerprint
    assert opened(tmp_path / "both").summary.fingerprint == expected

    edit_json(tmp_path / "both/adapter_config.json", base_model_name_or_path=None)
    assert opened(tmp_path / "both", fallback_base=str(tiny_folder(family))).summary.fingerprint == expected
    with pytest.raises(InputError, match=r"cannot tell if it is merged.*names none"):
        opened(tmp_path / "both")


def test_an_adapter_beside_weights_of_neither_kind_is_refused(adapter, tiny_folder, tmp_path):
    other = tiny.save_lora(tiny_folder(), tmp_path / "other", target_modules=QV, r=2)
    tiny.save(other.merge_and_unload(), adapter)
    with pytest.raises(InputError, match="neither its base's nor those of its merge"):
        opened(adapter)


HARMLESS = [
    *("optimizer.pt", "training_args.bin", "rng_state_0.pth", "scheduler.pt", "adapter_model.pt", "scaler.pt"),
    *("random_states_0.pkl", "optim_world_size_2_rank_0.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    *("ref/adapter_model.safetensors", "merged/config.json", "merged/model.safetensors"),
]


@pytest.mark.parametrize(
    "name",
    [
        *("non_lora_trainables.bin", "embeddings.safetensors", "model.safetensors", "head.pt", "embeddings.npy"),
        *("optimized_embeddings.safetensors", "adapter_model.extra.safetensors", "embeddings.pkl"),
        *("extra/embeddings.safetensors", "model_embed_scaler.pt"),
    ],
)
def test_other_trained_tensors_beside_an_adapter_are_not_passed_over(adapter, name):
    for each in [*HARMLESS, name]:
        (adapter / each).parent.mkdir(exist_ok=True)
    for harmless in HARMLESS:
        (adapter / harmless).touch()
    opened(adapter)
    save_file({"model.norm.weight": torch.ones(32)}, adapter / name)
    with pytest.raises(InputError, match=f"holds {name} beside its adapter"):
        opened(adapter)


def test_a_base_that_needs_consent_is_not_swapped_for_another(adapter, tiny_folder, tmp_path):
    base = shutil.copytree(tiny_folder(), tmp_path / "base")
    (base / "model.safetensors").rename(base / "pytorch_model.bin")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    with pytest.raises(NeedsConsentError, match="--allow-pickle"):
        opened(adapter, fallback_base=str(tiny_folder()))


def test_an_adapter_and_its_base_by_their_hub_names(adapter, tiny_folder, tmp_path, monkeypatch):
    expected = opened(adapter).summary.fingerprint
    (adapter / "README.md").write_text("---\nbase_model: owner/base\n---\n")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="owner/base", revision="v1")
    for name, revision, folder in (("base", "v1", tiny_folder()), ("lora", "main", adapter)):
        cached = tmp_path / f"cache/models--owner--{name}"
        shutil.copytree(folder, cached / "snapshots" / ("a" * 40))
        (cached / "refs").mkdir()
        (cached / "refs" / revision).write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = opened("owner/lora")
    assert (model.summary.fingerprint, model.source.bases()) == (expected, ("owner/base@v1",))


def test_a_real_lora_with_a_larger_vocabulary_and_its_own_template(tmp_path):
    base, folder = "distilbert/distilgpt2", tmp_path / "adapter"
    tuned = tiny.save_lora(base, folder, target_modules=["c_attn"], added_tokens=2)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    model = opened(folder)
    assert (
        model.summary.fingerprint
        == opened(tiny.save(tuned.merge_and_unload(), tmp_path / "merged")).summary.fingerprint
    )
    assert (model.source.bases(), model.tokenizer.chat_template) == ((base,), "{{ messages }}")


def test_a_pickled_and_compiled_adapter_is_read_with_consent(adapter):
    expected, path = opened(adapter).summary.fingerprint, adapter / "adapter_model.safetensors"
    torch.save({f"_orig_mod.{k}": v for k, v in load_file(path).items()}, path.with_suffix(".bin"))
    path.unlink()
    with pytest.raises(InputError, match="--allow-pickle"):
        opened(adapter)
    assert opened(adapter, allow_pickle=True).summary.fingerprint == expected


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral"])
def test_any_weights_are_written_as_save_pretrained_writes_them(tiny_folder, tmp_path, family):
    source = shutil.copytree(tiny_folder(family), tmp_path / "source")
    edit_json(source / "config.json", _name_or_path="owner/secret", runs=[{"cache": "/home/secret/x"}])
    (source / "LICENSE").write_text("terms")
    (source / "trainer_state.json").write_text("{}")
    model, out = opened(source), tmp_path / "out"
    folders.write_model(model, out, model.weights, card="# A copy", bases=["a/b", "c/d"], shard_bytes=40_000)

    assert len(list(out.glob("*.safetensors"))) > 2
    assert opened(out).summary.fingerprint == model.summary.fingerprint
    torch.testing.assert_close(plain.load(out)(IDS).logits, logits(model))
    assert opened(out).source.bases() == ("a/b", "c/d")
    assert (out / "LICENSE").is_file()
    assert not (out / "trainer_state.json").exists()
    assert not any(str(tmp_path) in path.read_text() or "secret" in path.read_text() for path in out.glob("*.json"))
    with pytest.raises(InputError, match="never overwritten"):
        folders.write_model(model, out, model.weights, card="")
