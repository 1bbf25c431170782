"""A LoRA that is trained on a base and runs on a fine-tune, against PEFT and transformers in this process."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import holdback
from holdback import InputError
from holdback.core.option_groups import LoadOptions
from holdback.core.progress import SILENT
from holdback.core.run import Run
from holdback.data import Example, load_corpus
from holdback.guarding.app import guarding
from holdback.guarding.keys_editing import editing
from holdback.guarding.options import GuardOptions
from holdback.guarding.sealed import adapters_folder, seal
from holdback.model.added_lora import read_added_lora
from holdback.model.opening import open_model
from holdback.model.states import sample_continuations
from holdback.model.stitching import StitchedModel, assemble
from holdback.ship.tune.scale import choose_scale
from tests.deployment import deployed
from tests.deployment.deployed import ACME, BOLT
from tests.deployment.test_plain_model import ask, assert_answers_as, client_of
from tests.guard.models import FIRST_PAIR
from tests.guard.servers import running
from tests.support import plain, tiny
from tests.support.gguf_files import tiny_llama, write_gguf
from tests.support.llama_server import llama_server

IDS = torch.tensor([[5, 6, 7, 8, 9]])
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def opened(folder):
    return open_model(str(folder), LoadOptions(device="cpu"))


def with_peft(model, adapter):
    return peft.PeftModel.from_pretrained(plain.load(model), adapter).eval()


@pytest.fixture(scope="module")
def llama(tiny_folder):
    return opened(tiny_folder())


@pytest.fixture(scope="module")
def theirs(tiny_folder, tmp_path_factory):
    tiny.save_lora(tiny_folder(), folder := tmp_path_factory.mktemp("theirs"), target_modules=["q_proj", "up_proj"])
    return folder


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_tune_writes_a_lora_that_peft_loads_with_the_loss_it_reports(family, tiny_folder, tmp_path, command):
    data, base = deployed.write_rows(tmp_path / "rows.jsonl"), tiny_folder(family)

    done = command(f"tune {base} --lora 2 --data {data} --batch-tokens 64 --learning-rate 0.02 --out tuned")

    assert done.code == 0, done.err
    assert "an adapter can reveal its training data" in " ".join(done.out.split())
    result, adapter = holdback.load_result(tmp_path / "tuned"), tmp_path / "tuned" / "adapter"
    assert sorted(path.name for path in adapter.iterdir()) == ["adapter_config.json", "adapter_model.safetensors"]
    assert str(base.parent) not in (adapter / "adapter_config.json").read_text()
    held_out = load_corpus([str(data)], tiny.byte_tokenizer(), rows=60, max_tokens=99, seed=0).examples[:6]
    assert result.losses[-1] == pytest.approx(loss_on_answers(with_peft(base, adapter), held_out), abs=1e-4)
    assert result.losses[-1] < result.loss_before - 0.2


def loss_on_answers(network, examples):
    terms = []
    for example in examples:
        found = plain.log_probabilities(network, example.ids)
        terms += [
            -found[at - 1, example.ids[at]].item() for at in range(max(1, example.answer_start), len(example.ids))
        ]
    return sum(terms) / len(terms)


def test_tune_never_overwrites_its_lora_and_finishes_a_stopped_run(tiny_folder, tmp_path, monkeypatch):
    flags = {"data": deployed.write_rows(tmp_path / "rows.jsonl", 10), "device": "cpu", "out": tmp_path / "tuned"}
    with pytest.raises(InputError, match="Add --lora 16"):
        holdback.tune(tiny_folder(), **flags)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "write_result", None)
        with pytest.raises(TypeError):
            holdback.tune(tiny_folder(), lora=2, **flags)

    assert holdback.tune(tiny_folder(), lora=2, **flags) == holdback.load_result(tmp_path / "tuned")
    with pytest.raises(InputError, match="never overwritten"):
        holdback.tune(tiny_folder(), lora=2, **flags)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
@torch.no_grad()
def test_an_added_lora_is_pefts_when_hooked_merged_and_saved(family, fields, tiny_folder, tmp_path):
    expected = tiny.save_lora(tiny_folder(family), tmp_path / "theirs", target_modules="all-linear", **fields)(IDS)
    model, network = opened(tiny_folder(family)), plain.load(tiny_folder(family))
    before = network(IDS).logits

    lora = read_added_lora(tmp_path / "theirs", model.architecture)
    lora.save(tmp_path / "saved", "base")
    with lora.applied(network):
        hooked = network(IDS)
    merged = assemble(StitchedModel.whole(lora.on(model).weights))(IDS)

    for found in (hooked, merged, with_peft(tiny_folder(family), tmp_path / "saved")(IDS)):
        torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)
    assert torch.equal(network(IDS).logits, before)
    assert lora.on(model).summary.fingerprint != model.summary.fingerprint


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"base_model.model.lm_head.weight": torch.zeros(260, 32)}, {}, "more than a plain LoRA"),
        ({f"{Q_PROJ}.lora_magnitude_vector": torch.zeros(32)}, {}, "more than a plain LoRA"),
        ({"base_model.model.lm_head.lora_A.weight": torch.zeros(4, 32)}, {}, "no linear module in a layer"),
        ({f"{Q_PROJ}.lora_A.default.weight": torch.zeros(4, 32)}, {}, "two LoRAs"),
        ({f"{Q_PROJ}.lora_A.weight": torch.zeros(4, 31)}, {}, "have shapes"),
        ({f"{Q_PROJ}.lora_A.weight": torch.tensor(1.0)}, {}, "have shapes"),
        ({f"{Q_PROJ}.lora_A.weight": torch.zeros(4, 32, dtype=torch.int8)}, {}, "floating-point"),
        ({f"{Q_PROJ}.lora_A.weight": torch.full((4, 32), torch.nan)}, {}, "not finite"),
        ({}, {"lora_alpha": 1e300}, "not finite"),
        ({}, {"lora_alpha": 10**400}, "not valid"),
        ({}, {"use_dora": True}, "use_dora"),
        ({}, {"alpha_pattern": {"(.*)*x": 1}}, "regular expression"),
    ],
)
def test_anything_but_a_plain_lora_is_refused(tensors, config, message, theirs, llama, tmp_path):
    folder = shutil.copytree(theirs, tmp_path / "theirs")
    save_file(load_file(theirs / "adapter_model.safetensors") | tensors, folder / "adapter_model.safetensors")
    settings = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(settings | config))

    with pytest.raises(InputError, match=message):
        read_added_lora(folder, llama.architecture)


def test_a_pickle_or_a_link_to_another_adapter_is_refused(theirs, llama, tmp_path):
    shutil.copy(theirs / "adapter_config.json", tmp_path)
    torch.save(load_file(theirs / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match=r"pickle.*Ask for safetensors"):
        read_added_lora(tmp_path, llama.architecture)

    (tmp_path / "adapter_model.safetensors").symlink_to(theirs / "adapter_model.safetensors")
    with pytest.raises(InputError, match="link"):
        read_added_lora(tmp_path, llama.architecture)


@pytest.mark.parametrize("planted", [1.0, 0.4])
def test_the_scale_that_wrote_the_text_is_found(planted, theirs, llama, tiny_folder):
    lora = read_added_lora(theirs, llama.architecture).scaled(10)
    network, prompts = plain.load(tiny_folder()), tiny.random_rows(32)
    with lora.scaled(planted).applied(network):
        answers = sample_continuations(network, prompts, 48, seed=0)
    text = [Example((*prompt, *answer), len(prompt)) for prompt, answer in zip(prompts, answers, strict=True)]

    scale = choose_scale(llama, lora, text)

    assert scale.value == planted
    with lora.applied(network):
        assert scale.losses[1.0] == pytest.approx(loss_on_answers(network, text), abs=1e-3)


def admit(keys, name, lora, fingerprint):
    record = seal(keys, name, lambda folder: lora.save(folder, "base"), fingerprint, retrained=False)
    with editing(keys) as document:
        document.set(name, "adapter", record.fields())
    return adapters_folder(keys) / record.name


def test_each_key_gets_its_own_adapter_without_a_restart(theirs, llama, tiny_folder, tmp_path, caplog):
    deployed.write_keys(tmp_path)
    keys, fingerprint = tmp_path / "keys.toml", llama.summary.fingerprint
    lora = read_added_lora(theirs, llama.architecture)
    acmes = admit(keys, "acme", lora, fingerprint)

    with (
        deployed.served_model(tiny_folder(), keys=keys) as url,
        client_of(url, ACME) as acme,
        client_of(url, BOLT) as bolt,
    ):
        assert_answers_as(with_peft(tiny_folder(), theirs), acme)
        assert_answers_as(plain.load(tiny_folder()), bolt)
        assert acmes.name not in bolt.get("/v1/models").text
        assert ask(bolt, model=acmes.name).status_code == 404

        bolts = admit(keys, "bolt", lora.scaled(-3), fingerprint)
        assert_answers_as(with_peft(tiny_folder(), bolts), bolt)

        def choices(client):
            return ask(client, max_tokens=20).json()["choices"]

        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(choices, [acme, bolt] * 2)) == [choices(acme), choices(bolt)] * 2

        changed = admit(keys, "bolt", lora.scaled(2), fingerprint)
        shutil.copy(acmes / "adapter_model.safetensors", changed)
        assert ask(bolt).json()["error"]["code"] == "adapter_unavailable"
        admit(keys, "bolt", lora, "another model")
        assert (ask(bolt).status_code, ask(acme).status_code) == (503, 200)
    assert "has changed since it was admitted" in caplog.text
    assert "admitted for another model" in caplog.text


def converted(folders, model):
    """By llama.cpp's own converter, which is started once for all."""
    script = Path(os.environ["HOLDBACK_GGUF_CONVERTER"]).with_name("convert_lora_to_gguf.py")
    program = f"import runpy, sys\nsys.path.insert(0, {str(script.parent)!r})\n"
    for folder in folders:
        words = [str(script), str(folder), "--base", str(model), "--outfile", f"{folder}.gguf", "--outtype", "f32"]
        program += f"sys.argv = {words!r}\nrunpy.run_path(sys.argv[0], run_name='__main__')\n"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [f"{folder}.gguf" for folder in folders]


@pytest.mark.needs("llama.cpp", "gguf-converter")
def test_two_sealed_adapters_on_llama_cpp_are_each_kept_to_their_key(tmp_path):
    network, tokenizer = tiny_llama()
    with torch.no_grad():
        # No likeliest token is then a stray byte.
        network.lm_head.weight[:FIRST_PAIR] = 0
    for part in (network, tokenizer):
        part.save_pretrained(folder := tmp_path / "model")
    tiny.save_lora(folder, tmp_path / "theirs", target_modules="all-linear")
    model, keys = opened(folder), Path(deployed.write_keys(tmp_path))
    lora = read_added_lora(tmp_path / "theirs", model.architecture)
    sealed = {ACME: admit(keys, "acme", lora, "any"), BOLT: admit(keys, "bolt", lora.scaled(-1), "any")}

    def greedy(network):
        output = network.generate(input_ids=tokenizer("some words", return_tensors="pt").input_ids, max_new_tokens=4)
        return tokenizer.decode(output[0, -4:])

    truth = {key: greedy(with_peft(folder, adapter)) for key, adapter in sealed.items()}
    assert len({*truth.values(), greedy(network)}) == 3
    files = ",".join(converted(sealed.values(), folder))
    with (
        llama_server(write_gguf(network, tokenizer, tmp_path / "model.gguf"), "--lora", files) as upstream,
        guarding(GuardOptions.of({"upstream": upstream, "keys": keys}), SILENT) as app,
        running(app) as url,
    ):
        for key, other in ((ACME, BOLT), (BOLT, ACME)):
            with client_of(url, key) as client:
                body = {"prompt": "some words", "temperature": 0, "max_tokens": 4}
                assert client.post("/v1/completions", json=body).json()["choices"][0]["text"] == truth[key]
                assert client.post("/v1/completions", json=body | {"model": sealed[other].name}).status_code == 404
                both = [{"id": number, "scale": 1} for number in range(2)]
                assert client.post("/v1/completions", json=body | {"lora": both}).status_code == 400
                assert client.get("/lora-adapters").is_client_error
                listed = client.get("/v1/models").text
                assert (sealed[key].name in listed, sealed[other].name in listed) == (True, False)
