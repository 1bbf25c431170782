"""What `split` writes, what it refuses, and what `join` gives back."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import holdback
from holdback import InputError
from holdback.ship.bundles import open_bundle
from holdback.ship.split import run as splitting
from tests.deployment.deployed import changed_copy
from tests.support import forked, plain, tiny


def tensors_in(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def test_the_command_takes_its_layers_from_a_plan(command, tiny_folder, tmp_path):
    plan = holdback.plan(
        tiny_folder(), samples=4, seeds=1, max_tokens=16, epsilon=1, device="cpu", out=tmp_path / "plan"
    )
    stored = json.loads((tmp_path / "plan" / "result.json").read_text())
    (tmp_path / "plan" / "result.json").write_text(json.dumps(stored | {"private_layers": [0], "decision": "clear"}))

    done = command(f"split {tiny_folder()} --plan plan --out halves --json")

    assert done.code == 0, done.err
    result = holdback.load_result(tmp_path / "halves")
    assert (result.private_layers, result.model.fingerprint) == ((0,), plan.model.fingerprint)
    assert json.loads(done.out)["public"]["tensors"] == len(tensors_in(tmp_path / "halves" / "public")) == 30
    assert "bit for bit" in command("join halves/public halves/private --out joined").out


def test_each_side_gets_its_layers_and_nothing_else(tmp_path):
    # With 12 layers, a loose match on names confuses layer 1 with 10 and 11.
    network = tiny.perturbed(tiny.config_of("llama", num_hidden_layers=12, hidden_size=128, intermediate_size=256))
    folder = tiny.save(network.bfloat16(), tmp_path / "secret-project" / "model", max_shard_size="1MB")
    (folder / "trainer_state.json").write_text("{}")
    (folder / "LICENSE").write_text("terms")

    holdback.split(folder, private="0-1", shard_mib=1, device="cpu", out=tmp_path / "out")

    public, private = tmp_path / "out" / "public", tmp_path / "out" / "private"
    original = tensors_in(folder)
    secret = {name for name in original if name.startswith(("model.layers.0.", "model.layers.1."))}
    assert set(tensors_in(public)) == set(original) - secret
    assert set(tensors_in(private)) == secret | {name for name in original if ".layers." not in name}
    assert len(shards := list(public.glob("*.safetensors"))) > 2
    assert all(shard.stat().st_size < 1.01 * 2**20 for shard in shards)
    assert (public / "LICENSE").exists()
    assert not (public / "trainer_state.json").exists()
    published = b"".join(path.read_bytes() for path in public.iterdir())
    for hidden in (b"secret-project", open_bundle(str(private), "private").manifest.secret.encode()):
        assert hidden not in published
    assert not any(original[name].view(torch.uint8).numpy().tobytes() in published for name in secret)
    assert private.stat().st_mode & 0o077 == 0
    assert "holdback.load(" in (public / "README.md").read_text()

    holdback.join(public, private, shard_mib=1, out=tmp_path / "joined")
    joined = plain.load(tmp_path / "joined" / "model", torch.bfloat16)
    torch.testing.assert_close(joined.state_dict(), network.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("side", ["public", "private"])
def test_plain_loading_fails(side, halves):
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(halves() / side)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        # As OpenAI's own GPT-2 files are: no prefix, and a mask stored in every layer.
        (
            "gpt2",
            lambda tensors: (
                {name.removeprefix("transformer."): value for name, value in tensors.items()}
                | {"h.3.attn.bias": torch.ones(1, 1, 4, 4).tril()}
            ),
        ),
        ("mixtral", None),
    ],
)
def test_other_layouts_on_disk_come_back_as_they_were(family, change, tiny_folder, tmp_path):
    fused = plain.load(tiny_folder(family)).state_dict()
    folder = changed_copy(tiny_folder(family), tmp_path / "model", change or (lambda _: fused))

    holdback.split(folder, private=0, device="cpu", out=tmp_path / "out")
    holdback.join(tmp_path / "out" / "public", tmp_path / "out" / "private", out=tmp_path / "joined")

    assert not [name for name in tensors_in(tmp_path / "out" / "public") if ".0." in name or name == "h.3.attn.bias"]
    torch.testing.assert_close(tensors_in(tmp_path / "joined" / "model"), tensors_in(folder), atol=0, rtol=0)


def test_a_pickle_with_tied_weights_becomes_safetensors(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("gpt2"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(state := plain.load(tiny_folder("gpt2")).state_dict(), folder / "pytorch_model.bin")

    holdback.split(folder, private=0, allow_pickle=True, device="cpu", out=tmp_path / "out")
    holdback.join(tmp_path / "out" / "public", tmp_path / "out" / "private", out=tmp_path / "joined")

    torch.testing.assert_close(tensors_in(tmp_path / "joined" / "model"), dict(state), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("public", "private", "disguise"),
    [
        ("3.mlp.up_proj", "0.mlp.up_proj", torch.clone),
        ("3.mlp.down_proj", "0.mlp.up_proj", lambda value: value.T.contiguous()),
        ("2.mlp.gate_proj", "1.mlp.up_proj", torch.Tensor.bfloat16),
        ("2.input_layernorm", "0.post_attention_layernorm", torch.clone),
    ],
)
def test_a_private_tensor_under_a_public_name_is_found(public, private, disguise, tiny_folder, tmp_path):
    public, private = f"model.layers.{public}.weight", f"model.layers.{private}.weight"
    folder = changed_copy(tiny_folder(), tmp_path / "model", lambda own: own | {public: disguise(own[private])})

    with pytest.raises(InputError, match=f"{public} holds the values of the private {private}"):
        holdback.split(folder, private="0-1", device="cpu", out=tmp_path / "out")

    assert not list((tmp_path / "out").glob("*public*"))


def test_the_last_check_does_not_trust_the_allow_list(tiny_folder, tmp_path, monkeypatch):
    sides = splitting._sides

    def with_a_slip(model, published):
        found = sides(model, published)
        found.public.append(found.guarded[0])
        return found

    monkeypatch.setattr(splitting, "_sides", with_a_slip)
    with pytest.raises(InputError, match="holds the values of the private"):
        holdback.split(tiny_folder(), private=0, device="cpu", out=tmp_path)


def test_untrained_norms_are_no_leak(tmp_path):
    folder = tiny.save(transformers.AutoModelForCausalLM.from_config(tiny.config_of("gpt2")), tmp_path / "model")

    assert holdback.split(folder, private=0, device="cpu", out=tmp_path / "out").logit_difference < 1e-4


@pytest.mark.parametrize(
    ("family", "layers", "message"),
    [
        ("llama", "none", "No layer is private"),
        ("llama", "0,2", "cannot keep only layers 0, 2 private.*--private 0-2"),
        ("llama", "last", "cannot keep only layer 3 private"),
        ("gemma4_shared_keys", "0-1", r"after layer 1: .*\(shared KV\)"),
    ],
)
def test_cuts_that_cannot_work_are_refused_by_name(family, layers, message, tiny_folder, tmp_path):
    with pytest.raises(InputError, match=message):
        holdback.split(tiny_folder(family), private=layers, device="cpu", out=tmp_path)

    assert not list(tmp_path.glob("p*"))


def test_a_cut_that_is_silently_wrong_is_refused(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("holdback.ship.halves.private.transcripts.is_given", lambda *_: False)

    with pytest.raises(InputError, match="the halves give other logits"):
        holdback.split(tiny_folder(), private=0, device="cpu", out=tmp_path)


_KILLED_AT_PUBLIC_SHARD = """
import os, signal, sys, holdback
from holdback.model import folders
write = folders.write_tensors
def write_then_die(path, tensors, **metadata):
    write(path, tensors, **metadata)
    if path.name.startswith("public"):
        os.kill(os.getpid(), signal.SIGKILL)
folders.write_tensors = write_then_die
holdback.split(sys.argv[1], private="0-1", device="cpu", out=sys.argv[2])
"""


def test_a_killed_split_leaves_no_false_bundle_and_goes_on(tiny_folder, halves, tmp_path):
    killed = forked.python("-c", _KILLED_AT_PUBLIC_SHARD, tiny_folder(), tmp_path)

    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".public.partial/*.safetensors"))
    assert [path.parent.name for path in tmp_path.rglob("holdback.json")] == ["private"]
    assert not (tmp_path / "public").exists()

    holdback.split(tiny_folder(), private="0-1", device="cpu", out=tmp_path)
    torch.testing.assert_close(tensors_in(tmp_path / "public"), tensors_in(halves() / "public"), atol=0, rtol=0)
    assert open_bundle(str(tmp_path / "public"), "public").is_sealed_by(
        open_bundle(str(tmp_path / "private"), "private")
    )
    assert not list(tmp_path.glob(".*.partial"))


def test_weights_are_never_overwritten(halves, tiny_folder, tmp_path):
    out = shutil.copytree(halves(), tmp_path / "out")
    (tmp_path / "joined" / "model").mkdir(parents=True)

    with pytest.raises(InputError, match="never overwritten"):
        holdback.split(tiny_folder(), private=0, device="cpu", out=out)
    with pytest.raises(InputError, match="never overwritten"):
        holdback.join(out / "public", out / "private", out=tmp_path / "joined")


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def _edit(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.safetensors", _flip_a_bit, "public-00001-of-00001.safetensors .* checksum differs"),
        ("*.safetensors", lambda path: path.write_bytes(path.read_bytes()[:999]), "checksum differs"),
        ("*.safetensors", Path.unlink, "is missing"),
        ("config.json", _edit(rms_norm_eps=1.0), "config.json .* checksum differs"),
        ("holdback.json", Path.unlink, "it has no holdback.json"),
        ("holdback.json", lambda path: path.write_text("[]"), "is damaged"),
        ("holdback.json", _edit(format_version=99), "Upgrade holdback"),
        ("holdback.json", _edit(private_layers=[1]), "not a prefix"),
        ("holdback.json", _edit(private_layers=[0]), "different splits"),
        ("holdback.json", _edit(files=[{"name": "../x", "bytes": 0, "sha256": ""}]), "outside its folder"),
        ("holdback.json", _edit(files=[]), "not those of the model that was split"),
    ],
)
def test_a_damaged_bundle_is_refused(pattern, damage, message, halves, tmp_path):
    damage(next(shutil.copytree(halves() / "public", tmp_path / "public").glob(pattern)))

    with pytest.raises(InputError, match=message):
        holdback.join(tmp_path / "public", halves() / "private", out=tmp_path / "out")

    assert not (tmp_path / "out" / "model").exists()


def test_halves_that_do_not_belong_together_are_refused(halves, tmp_path):
    with pytest.raises(InputError, match=r"different splits \(other weights\)"):
        holdback.join(halves() / "public", halves("qwen2", 2) / "private", out=tmp_path)
    with pytest.raises(InputError, match="is a private bundle"):
        holdback.join(halves() / "private", halves() / "public", out=tmp_path)
    with pytest.raises(InputError, match=f"Give {halves() / 'public'}"):
        holdback.join(halves(), halves(), out=tmp_path)


def test_a_bundle_opens_by_its_hub_name(halves, tmp_path, monkeypatch):
    commit, repository = "0" * 40, tmp_path / "models--owner--half"
    shutil.copytree(halves() / "public", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    assert open_bundle("owner/half", "public").tensors.names == sorted(tensors_in(halves() / "public"))

    next(repository.rglob("*.safetensors")).unlink()
    with pytest.raises(InputError, match="The hub did not give public-00001"):
        open_bundle("owner/half", "public")
