"""Split against whole over real HTTP, and back into the original files, for every core family."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import holdback
from tests.deployment import deployed
from tests.support import plain, tiny

CUTS = [
    *((family, 2) for family in [*tiny.FAMILIES, "falcon_alibi", "nemotron_h"]),
    # Where layers differ in kind, each half must also do without one of the kinds.
    ("gemma2", 1),
    ("lfm2", 1),
    ("jamba", 3),
    ("bloom", 4),
    ("gemma4_shared_keys", 4),
]


@pytest.mark.parametrize(("family", "cut"), CUTS)
def test_the_halves_give_the_whole_models_logits(family, cut, halves, tiny_folder):
    whole, inputs = plain.load(tiny_folder(family)), deployed.prompts()
    with deployed.served(halves(family, cut)) as url, torch.no_grad():
        model = holdback.load(halves(family, cut) / "public", url, device="cpu")

        for given in ({**inputs, "use_cache": False}, {"input_ids": inputs["input_ids"]}):
            torch.testing.assert_close(model(**given).logits, whole(**given).logits, atol=1e-4, rtol=0)
        deployed.assert_generates_alike(model, whole, inputs)
        deployed.assert_generates_alike(model, whole, inputs, num_beams=3)


# Tied heads, experts that are fused on loading, and names that differ on disk.
@pytest.mark.parametrize("family", ["gemma4_text", "gpt_neox", "opt_350m", "mixtral", "gpt_oss", "mamba", "qwen3_next"])
def test_join_gives_back_every_bit(family, halves, tiny_folder, tmp_path):
    holdback.join(halves(family, 2) / "public", halves(family, 2) / "private", out=tmp_path)

    original = load_file(tiny_folder(family) / "model.safetensors")
    joined = {name: value for path in tmp_path.glob("model/*.safetensors") for name, value in load_file(path).items()}
    torch.testing.assert_close(joined, original, atol=0, rtol=0)


def test_a_real_model_gives_the_whole_models_logits(tmp_path):
    name = "distilbert/distilgpt2"
    holdback.split(name, private="0-1", device="cpu", out=tmp_path)
    tokenizer = deployed.tokenizer_of(tmp_path, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(
        ["The President of the United", "Once upon a time, in a small town,"], return_tensors="pt", padding=True
    )

    with deployed.served(tmp_path) as url:
        found = deployed.generate(holdback.load(tmp_path / "public", url, device="cpu"), inputs)

    deployed.assert_same(found, deployed.generate(plain.load(name), inputs))
    assert "United States" in tokenizer.decode(found.sequences[0])


def test_a_long_rope_may_cross_its_threshold(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    config = tiny.config_of("phi3", original_max_position_embeddings=11, rope_parameters=rope)
    folder = tiny.save(tiny.perturbed(config), tmp_path / "phi3")
    holdback.split(folder, private="0-1", device="cpu", out=tmp_path)

    with deployed.served(tmp_path) as url:
        model = holdback.load(tmp_path / "public", url, device="cpu")
        # Without a cache, since in transformers 5.17 the whole model forgets its prompt at the threshold.
        expected = deployed.generate(plain.load(folder), deployed.prompts(), tokens=6, use_cache=False)
        deployed.assert_same(deployed.generate(model, deployed.prompts(), tokens=6), expected)
    with deployed.served(tmp_path, whole=True) as url, deployed.raw_client(tmp_path, url) as raw:
        asked = {"prompt": expected.sequences[0, :9].tolist(), "temperature": 0, "max_tokens": 6, "logprobs": 1}
        found = raw.post("/v1/completions", json=asked).json()["choices"][0]["logprobs"]["token_logprobs"]
    assert found == pytest.approx(torch.stack(expected.logits)[:, 0].log_softmax(-1).amax(-1).tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"])
def test_assisted_decoding_may_take_tokens_back(family, halves, tiny_folder):
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8] * 4])}
    with deployed.served(halves(family, 2)) as url:
        model = holdback.load(halves(family, 2) / "public", url, device="cpu")
        whole = plain.load(tiny_folder(family))
        try:
            expected = deployed.generate(whole, inputs, tokens=8, prompt_lookup_num_tokens=3)
        except ValueError:  # transformers 5.17 has no assisted decoding for a model with a recurrent state.
            with pytest.raises(ValueError, match="not supported with stateful models"):
                deployed.generate(model, inputs, tokens=8, prompt_lookup_num_tokens=3)
        else:
            deployed.assert_same(deployed.generate(model, inputs, tokens=8, prompt_lookup_num_tokens=3), expected)


def test_the_text_side_of_a_model_that_also_sees(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny.config_of("gemma3_text").to_dict(),
        vision_config={**vision, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    folder = tiny.save(tiny.perturbed(config), tmp_path / "gemma3")
    holdback.split(folder, private="0-1", device="cpu", out=tmp_path)

    with deployed.served(tmp_path) as url:
        model = holdback.load(tmp_path / "public", url, device="cpu")
        deployed.assert_generates_alike(model, plain.load(folder), deployed.prompts())
        with pytest.raises(holdback.InputError, match="cannot take pixel_values"):
            model(**deployed.prompts(), pixel_values=torch.zeros(1, 3, 8, 8))


@pytest.mark.usefixtures("module_cache")
def test_a_models_own_code_travels_with_it_and_runs_only_if_trusted(tiny_folder, whole, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "own")
    (folder / "settings.py").write_text("import transformers as t\nclass Config(t.LlamaConfig): model_type = 'own'\n")
    (folder / "network.py").write_text(
        "import transformers as t\nfrom .settings import Config\nclass Own(t.LlamaForCausalLM): config_class = Config\n"
    )
    (folder / "train.py").write_text("# not for customers\n")
    classes = {"AutoConfig": "settings.Config", "AutoModelForCausalLM": "network.Own"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    holdback.split(folder, private="0-1", trust_remote_code=True, device="cpu", out=tmp_path)

    assert {path.name for path in tmp_path.glob("public/*.py")} == {"network.py", "settings.py"}
    with deployed.served(tmp_path, trust_remote_code=True) as url:
        with pytest.raises(holdback.InputError, match="own Python code"):
            holdback.load(tmp_path / "public", url)
        model = holdback.load(tmp_path / "public", url, device="cpu", trust_remote_code=True)
        deployed.assert_generates_alike(model, whole, deployed.prompts())
