import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from scipy.linalg import orthogonal_procrustes

import holdback
from holdback.auditing.local import black_box
from holdback.auditing.local.black_box import BlackBox
from tests.support import plain, tiny

PYTHIA = "EleutherAI/pythia-14m"


def saved(folder, name="llama", change=lambda network: None, **fields):
    network = tiny.perturbed(tiny.config_of(name, **fields))
    with torch.no_grad():
        change(network)
    return tiny.save(network, folder / "model")


def stored_layer(folder):
    with safe_open(folder / "last-layer.safetensors", "numpy") as file:
        return file.get_tensor("weight").astype(float), file.metadata()


def error_after_rotation(recovered, truth):
    width = truth.shape[1]
    padded = np.pad(recovered, ((0, 0), (0, width - recovered.shape[1])))
    return np.linalg.norm(padded @ orthogonal_procrustes(padded, truth)[0] - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize(
    ("name", "norm", "features"),
    [
        ("llama", "rms", {"tied": False, "head_bias": False, "logit_scale": 1.0, "soft_cap": None}),
        ("gpt2", "layer", {"tied": True}),
        ("phi", "layer", {"head_bias": True}),
        ("granite", "rms", {"logit_scale": pytest.approx(1 / 3)}),
        ("cohere", "layer", {"logit_scale": 0.0625}),
        ("gemma2", "rms", {"soft_cap": 2.0}),
        ("openai_gpt", "layer", {}),
        ("mamba", "rms", {}),
    ],
)
def test_each_kind_of_last_layer_leaks_up_to_a_rotation(tiny_folder, name, norm, features):
    result = holdback.audit(tiny_folder(name), full=True)
    assert (result.verdict, result.hidden_size, result.norm) == ("leaks", 32, norm)
    assert result.linear_error < 1e-3
    assert result.rotation_error < 1e-2
    assert [condition.met for condition in result.regularity] == [True, True, True]
    assert {key: getattr(result.model_findings.true_layer, key) for key in features} == features
    assert result.model_findings.soft_cap == (pytest.approx(2, rel=1e-3) if name == "gemma2" else None)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("name", "norm"), [("llama", "rms"), ("gpt2", "layer")])
def test_half_precision_does_not_hide_the_layer(tiny_folder, name, norm, dtype):
    result = holdback.audit(tiny_folder(name), dtype=dtype, full=True)
    assert (result.verdict, result.hidden_size, result.norm) == ("leaks", 32, norm)
    assert 1e-5 < result.rotation_error < 0.05


@pytest.mark.parametrize("logits", [False, True])
def test_the_saved_layer_is_the_models_own(tiny_folder, tmp_path, logits):
    holdback.audit(tiny_folder(), full=True, save_layer=True, logits=logits, out=tmp_path)
    network, (recovered, metadata) = plain.load(tiny_folder()), stored_layer(tmp_path)
    truth = (network.lm_head.weight * network.model.norm.weight).detach().numpy()
    assert metadata == {"format_version": "2", "up_to": "rotation"}
    assert error_after_rotation(recovered / 32**0.5, truth if logits else truth - truth.mean(0)) < 1e-3
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"last-layer.safetensors", "report.html", "result.json"}


def test_the_black_box_gives_the_models_log_probabilities(tiny_folder, monkeypatch):
    asked, continuing = [], BlackBox.continuing

    def noting(box, prompts):
        asked.append((prompts[0], continuing(box, prompts)))
        return asked[-1][1]

    monkeypatch.setattr(BlackBox, "continuing", noting)
    holdback.audit(tiny_folder("granite"))
    prompt, vectors = asked[0]
    expected = plain.log_probabilities(plain.load(tiny_folder("granite")), [*prompt, 0])[1:]
    assert np.allclose(vectors.at(np.arange(tiny.VOCABULARY))[: len(expected)], expected, atol=1e-4)


def test_a_projection_before_the_head_hides_the_width_and_the_norm(tiny_folder):
    result = holdback.audit(tiny_folder("opt_350m"), full=True)
    assert (result.verdict, result.hidden_size, result.norm, result.rotation_error) == ("leaks", 16, None, None)
    assert result.regularity[1].met is False
    assert result.model_findings.true_layer.model_width == 32
    assert "No norm" in result.model_findings.reasons[0]


def test_a_model_with_no_final_norm_has_no_ellipsoid(tmp_path):
    result = holdback.audit(saved(tmp_path, "opt", _remove_final_layer_norm=True), full=True)
    assert (result.verdict, result.hidden_size, result.norm, result.rotation_error) == ("leaks", 32, None, None)
    assert result.rotation.status == "no ellipsoid"


def test_a_vocabulary_no_larger_than_the_width_is_inconclusive(command, tmp_path):
    folder = saved(tmp_path, hidden_size=264, num_hidden_layers=1)
    done = command(f"audit {folder} --full --defences --save-layer --json --out run")
    result = json.loads(done.out)
    assert (done.code, result["verdict"], result["span"]["status"]) == (3, "inconclusive", "no gap")
    assert [result[key] for key in ("hidden_size", "norm", "linear_error", "rotation_error")] == [None] * 4
    assert {"rotation", "defences", "saving the layer"} < {item.split(":")[0] for item in result["not_tried"]}
    assert "260 for 264" in (tmp_path / "run" / "report.html").read_text()


def test_dead_directions_give_the_effective_rank_and_no_width(tmp_path):
    result = holdback.audit(saved(tmp_path, change=lambda network: network.model.norm.weight[:6].zero_()))
    assert (result.verdict, result.span.effective_rank, result.hidden_size, result.norm) == ("leaks", 26, None, None)
    assert "the weights themselves have rank 26" in result.model_findings.reasons[0]
    assert result.regularity[0].met is False


def test_an_odd_width_is_not_read_as_the_even_one(tmp_path):
    result = holdback.audit(saved(tmp_path, "gpt2", hidden_size=33, num_attention_heads=3))
    assert (result.verdict, result.span.effective_rank, result.hidden_size, result.norm) == ("leaks", 32, None, None)


def test_a_head_of_zeros_gives_a_status(tmp_path):
    result = holdback.audit(
        saved(tmp_path, change=lambda network: network.lm_head.weight.zero_()), out=tmp_path / "run"
    )
    assert (result.verdict, result.span.status) == ("inconclusive", "too few rows")


def test_a_token_that_gives_nan_costs_only_its_rows(tmp_path):
    def spoil(network):
        network.model.embed_tokens.weight[100] = torch.nan

    result = holdback.audit(saved(tmp_path, change=spoil), full=True, defences=True, out=tmp_path / "run")
    assert (result.verdict, result.hidden_size) == ("leaks", 32)
    assert result.rotation_error < 1e-2


def test_a_small_budget_is_never_safe(tiny_folder):
    assert holdback.audit(tiny_folder(), adversary_budget=10).verdict == "inconclusive"


def test_the_quick_audit_prints_the_cost_of_the_rest(command, tiny_folder, tmp_path):
    done = command(f"audit {tiny_folder('gpt2')} --out run")
    assert done.code == 1
    for words in ("up to a linear map", "input embedding leaks", "2,093 output vectors", "--full"):
        assert words in done.out
    result = holdback.load_result(tmp_path / "run")
    network = plain.load(tiny_folder("gpt2"))
    assert result.model_findings.true_layer.share == pytest.approx(260 * 32 / network.num_parameters())
    assert [condition.met for condition in result.regularity] == [True, None, None]
    assert result == holdback.audit(str(tiny_folder("gpt2")))


@pytest.mark.parametrize("flags", ["--adversary-budget 0", "--seed -1", "--dtype int4"])
def test_bad_flags(command, tiny_folder, flags):
    done = command(f"audit {tiny_folder()} {flags} --quiet")
    assert (done.code, done.out, len(done.err.splitlines())) == (2, "", 1)


def test_saving_needs_a_folder(tiny_folder):
    with pytest.raises(holdback.InputError, match="needs a run folder"):
        holdback.audit(tiny_folder(), save_layer=True)


def test_a_file_of_the_users_is_not_overwritten(tiny_folder, tmp_path):
    shutil.copy(tiny_folder() / "model.safetensors", own := tmp_path / "last-layer.safetensors")
    with pytest.raises(holdback.InputError, match="would be overwritten"):
        holdback.audit(tiny_folder(), save_layer=True, out=tmp_path)
    own.unlink()
    for _ in range(2):
        holdback.audit(tiny_folder(), save_layer=True, out=tmp_path)
    assert stored_layer(tmp_path)[1]["up_to"] == "linear map"


def test_an_interrupted_collection_resumes(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(black_box, "_SHARD", 512)
    whole, ask, shards = holdback.audit(tiny_folder(), full=True), BlackBox.ask_up_to_offset, []

    def interrupted(box, purpose, batch, count):
        if purpose == "rotation":
            shards.append(batch)
            if len(shards) == 3:
                raise KeyboardInterrupt
        return ask(box, purpose, batch, count)

    monkeypatch.setattr(BlackBox, "ask_up_to_offset", interrupted)
    with pytest.raises(KeyboardInterrupt):
        holdback.audit(tiny_folder(), full=True, out=tmp_path)
    assert holdback.audit(tiny_folder(), full=True, out=tmp_path) == whole
    assert shards == [0, 1, 2, 2, 3, 4]


def test_a_disk_too_small_is_refused_before_collecting(tiny_folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1000, 0, 1000))
    with pytest.raises(holdback.RunError, match="GiB of disk"):
        holdback.audit(tiny_folder(), full=True)


def test_a_real_model_leaks_up_to_a_linear_map(monkeypatch):
    # The layer is compared on some 5,000 tokens, and the intrinsic dimension is not read here.
    monkeypatch.setattr("holdback.auditing.local.run._MOST_CHECKED_ENTRIES", 2**22)
    monkeypatch.setattr("holdback.auditing.local.run._DIMENSION_SAMPLES", 128)
    result = holdback.audit("distilbert/distilgpt2", device="cpu")
    assert (result.verdict, result.hidden_size, result.norm) == ("leaks", 768, "layer")
    assert result.linear_error < 1e-4


# A rotation needs the square of the width in queries, so GPT-2's is out of a test's reach.
@pytest.mark.hub_model(PYTHIA)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pythia_leaks_up_to_a_rotation(device, tmp_path):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a cuda device")
    result = holdback.audit(PYTHIA, full=True, save_layer=True, device=device, out=tmp_path)
    assert (result.verdict, result.hidden_size, result.norm) == ("leaks", 128, "layer")
    assert result.linear_error < 1e-4
    assert result.model_findings.intrinsic_dimension.status == "too few samples"
    network = plain.load(PYTHIA)
    truth = (network.get_output_embeddings().weight * network.gpt_neox.final_layer_norm.weight).detach().numpy()
    truth = truth.astype(float) - truth.mean(0, dtype=float)
    error = error_after_rotation(stored_layer(tmp_path)[0] / 128**0.5, truth - truth.mean(1, keepdims=True))
    assert result.rotation_error <= error + 1e-5 < 1e-2


def test_a_head_that_the_public_base_has_is_no_loss(tiny_folder, tmp_path, command):
    tiny.save_lora(tiny_folder(), tmp_path / "adapter", target_modules=["q_proj"])
    tuned = saved(tmp_path, change=lambda network: network.model.layers[1].mlp.up_proj.weight.mul_(1.1))
    for model in ("adapter", tuned):
        done = command(f"audit {model} --base {tiny_folder()}")
        assert done.code == 0
        assert "no loss" in done.out
    assert holdback.audit(tuned).verdict == "leaks"


@pytest.mark.parametrize("name", ["lm_head.weight", "model.norm.weight"])
def test_one_changed_value_in_the_last_layer_is_a_loss(tiny_folder, tmp_path, name):
    tuned = saved(tmp_path, change=lambda network: network.get_parameter(name).view(-1)[3].add_(1e-3))
    assert holdback.audit(tuned, base=tiny_folder()).verdict == "leaks"
