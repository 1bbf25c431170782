"""A copy of a model has the original's other files byte for byte, and nothing else from its folder."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
import transformers
from huggingface_hub.utils import filter_repo_objects

import holdback
from holdback.core.option_groups import LoadOptions
from holdback.model import folders
from holdback.model.opening import open_model
from tests.support import forked, plain, taught, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEMPLATE = "{% for message in messages %}{{ message.content }}\r\n{% endfor %}"
PRIVATE = {
    "trainer_state.json": "{}",
    "training_args.bin": "",
    "optimizer.pt": "",
    "all_results.json": "{}",
    "train.log": "",
    "notes.txt": "",
    "train.py": "",
    ".env": "",
    "LICENSE_KEY": "",
    "tokenizer.backup.json": "{}",
    "deepspeed_config.json": "{}",
    "old.model": "",
    "checkpoint-5/tokenizer.json": "{}",
    "additional_chat_templates/notes.txt": "",
}


def opened(folder, **options):
    return open_model(str(folder), LoadOptions(device="cpu", **options))


def copy_of(model, target):
    folders.write_model(model, target, folders.stream(model.weights.files), card="")
    return target


def contents(folder):
    """Of every file but the weights and what holdback says about them."""
    own = ("README.md", ".gitignore", "holdback.json", "model.safetensors.index.json")
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".safetensors"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.name not in own}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """A tiny model with a SentencePiece tokenizer, in the files that Mistral 7B has on the hub."""
    sentencepiece = pytest.importorskip("sentencepiece")
    folder = tmp_path_factory.mktemp("mistral")
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(taught.sentences(200)),
            model_writer=file,
            model_type="bpe",
            vocab_size=380,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    write_files(
        folder,
        {
            "tokenizer_config.json": json.dumps(
                {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **special}
            ),
            "special_tokens_map.json": json.dumps(special),
            "added_tokens.json": "{ }",
            "chat_template.jinja": TEMPLATE,
            "additional_chat_templates/tool_use.jinja": "{{ tools }}",
            "LICENSE.txt": "terms",
            "Notice": "terms",
        },
    )
    transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"), False)
    tiny.perturbed(tiny.config_of("mistral", vocab_size=384, eos_token_id=2)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def written(mistral, tmp_path_factory):
    """What each command writes for a fine-tune that lies among the leavings of its training."""
    root = tmp_path_factory.mktemp("written")
    tuned = shutil.copytree(mistral, root / "tuned")
    network = plain.load(mistral)
    network.model.layers[0].mlp.up_proj.weight.data *= 1.5
    network.save_pretrained(root / "weights")
    shutil.copy(root / "weights/model.safetensors", tuned)
    write_files(tuned, PRIVATE)
    data = root / "data.jsonl"
    data.write_text("\n".join(json.dumps({"text": text}) for text in taught.sentences(200)))

    holdback.split(tuned, private=[0], base=mistral, device="cpu", out=root / "split")
    holdback.join(root / "split/public", root / "split/private", out=root / "join")
    holdback.harden(tuned, base=mistral, private="0", data=data, scoring_rows=20, device="cpu", out=root / "harden")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOLDBACK_MARK_KEY", "0123456789abcdef" * 4)
        holdback.mark(tuned, customer="acme", kl=0.05, data=data, device="cpu", out=root / "mark")
    return root


@pytest.mark.parametrize("folder", ["split/public", "split/private", "join/model", "harden/model", "mark/model"])
def test_every_command_copies_the_models_files_and_no_others(mistral, written, folder):
    assert contents(written / folder) == contents(mistral)


@pytest.mark.needs("llama.cpp", "gguf-converter")
def test_a_copy_goes_through_llama_cpps_converter_and_tokenises_as_the_original(mistral, written, tmp_path):
    # In words that the tokenizer never saw, the order of its merges matters.
    letters = random.Random(0).choices("".join(taught.sentences(20)), k=3000)
    text = f"Ann sees l'été, {''.join(letters)}"
    converter = Path(os.environ["HOLDBACK_GGUF_CONVERTER"])
    converted = forked.python(converter, written / "mark/model", "--outfile", tmp_path / "copy.gguf")
    assert converted.returncode == 0, converted.stderr
    command = ["llama-tokenize", "--model", tmp_path / "copy.gguf", "--ids", "--no-bos", "--log-disable", "-p", text]
    tokens = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    original = pytest.importorskip("sentencepiece").SentencePieceProcessor(str(mistral / "tokenizer.model"))
    assert tokens == original.encode(text)


def test_a_hub_models_files_are_copied(tmp_path):
    model = opened("distilbert/distilgpt2")
    folders.write_auxiliary_files(model, tmp_path)
    names = ["config.json", "generation_config.json", "merges.txt", "tokenizer.json", "tokenizer_config.json"]
    assert contents(tmp_path) == {name: (model.source.folder / name).read_bytes() for name in [*names, "vocab.json"]}


@pytest.mark.parametrize("ground", ["hub-public", "hub-private"])
def test_a_hub_model_is_copied_whole_with_a_path_kept_only_if_it_is_public(mistral, tmp_path, monkeypatch, ground):
    repository = shutil.copytree(mistral, tmp_path / "repository")
    settings = json.loads((repository / "tokenizer_config.json").read_text())
    with_path = json.dumps(settings | {"special_tokens_map_file": "/home/maker/map.json"})
    write_files(repository, {"tokenizer_config.json": with_path, "tokenizer.model.v3": "", "USE_POLICY.md": "terms"})
    expected = contents(repository)
    write_files(repository, PRIVATE)
    snapshot = tmp_path / "snapshot"

    def download(name, revision, **patterns):
        for file in filter_repo_objects(contents(repository), **patterns):
            (snapshot / file).parent.mkdir(exist_ok=True, parents=True)
            shutil.copy(repository / file, snapshot / file)
        shutil.copy(repository / "model.safetensors", snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(folders, "ask_if_public", lambda name: ground)
    files = contents(copy_of(opened("owner/model"), tmp_path / "copy"))
    if ground == "hub-private":
        assert json.loads(files.pop("tokenizer_config.json")) == settings
        del expected["tokenizer_config.json"]
    assert files == expected
    assert not (snapshot / "checkpoint-5").exists()


@pytest.fixture
def adapter(mistral, tmp_path):
    pytest.importorskip("peft")
    tiny.save_lora(mistral, tmp_path / "adapter", target_modules=["q_proj"])
    write_files(tmp_path / "adapter", PRIVATE)
    return tmp_path / "adapter"


def test_an_adapter_without_a_tokenizer_gets_its_bases(adapter, mistral, tmp_path):
    assert contents(copy_of(opened(adapter), tmp_path / "copy")) == contents(mistral)


def test_an_adapters_template_replaces_the_bases_in_every_place(adapter, mistral, tmp_path):
    base = shutil.copytree(mistral, tmp_path / "base")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    write_files(base, {"tokenizer_config.json": json.dumps(settings | {"chat_template": "old"})})
    write_files(base, {"chat_template.json": '{"chat_template": "old"}'})
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": str(base)}
    own = {"chat_template.jinja": "new\r\n", "tokenizer_config.json": '{"eos_token": "<unk>"}'}
    write_files(adapter, {**own, "adapter_config.json": json.dumps(config)})

    files = contents(copy_of(opened(adapter), tmp_path / "copy"))
    assert {name: text for name, text in files.items() if "template" in name} == {"chat_template.jinja": b"new\r\n"}
    assert json.loads(files["tokenizer_config.json"]) == settings | {"eos_token": "<unk>"}
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "copy").eos_token == "<unk>"
    assert files["tokenizer.model"] == (mistral / "tokenizer.model").read_bytes()


@pytest.mark.parametrize("added", [[], ["<tool>"]])
def test_what_a_trainer_dropped_from_the_tokenizer_comes_from_the_base(adapter, mistral, tmp_path, added):
    tokenizer = transformers.AutoTokenizer.from_pretrained(mistral)
    tokenizer.add_tokens(added)
    saved = [Path(path).relative_to(adapter).as_posix() for path in tokenizer.save_pretrained(adapter)]
    assert "tokenizer.model" not in saved

    files = contents(copy_of(opened(adapter), tmp_path / "copy"))
    assert all(files[name] == (adapter / name).read_bytes() for name in saved)
    assert files["tokenizer.model"] == (mistral / "tokenizer.model").read_bytes()
    assert json.loads(files["added_tokens.json"]) == dict.fromkeys(added, 380)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "copy").get_vocab() == tokenizer.get_vocab()


def test_another_tokenizer_is_not_mixed_with_the_models_own(mistral, tiny_folder, tmp_path):
    files = contents(copy_of(opened(mistral, tokenizer=str(tiny_folder())), tmp_path / "copy"))
    assert files["tokenizer.json"] == (tiny_folder() / "tokenizer.json").read_bytes()
    assert files.keys().isdisjoint(["tokenizer.model", "special_tokens_map.json", "chat_template.jinja"])


def test_a_credential_in_the_settings_is_not_copied(mistral, tmp_path):
    folder = shutil.copytree(mistral, tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write_files(folder, {"tokenizer_config.json": json.dumps(settings | {"use_auth_token": "hf_secret"})})
    assert json.loads(contents(copy_of(opened(folder), tmp_path / "copy"))["tokenizer_config.json"]) == settings


def test_secrets_and_private_places_in_the_config_are_not_copied(mistral, tmp_path):
    folder = shutil.copytree(mistral, tmp_path / "model")
    public = {"vision_tower": "maker/clip", "paper": "https://example.org/a.txt", "image_token": "<a/b.json>"}
    public |= {"vision_revision": "0a1b2c3d" * 5, "processor_class": "Qwen2VL72BForConditionalGeneration"}
    public |= {"num_key_value_heads": 2, "share_key": True, "drop_path": 0.1, "rope": {"type": "yarn"}}
    private = {
        "wandb_api_key": "one",
        "HF_TOKEN": "two",
        "dbPassword": "three",
        "aws_secret_access_key": "four",
        "output": "s3://acme-private/run",
        "tracker": "https://me:five@example.org",
        "train": "data/acme/tickets.jsonl",
        "logging_dir": "runs/acme",
        "wandb_token": "a-token-of-no-known-form",
        "openai_key": "a-key-of-no-known-form",
        "passwd": 7,
        "credentials": {"user": "dana", "pass": "eight"},
        "api_keys": ["nine"],
        "login": "hf_" + "AbCdEfGh" * 4,
        "tracking": "0a1b2c3d" * 5,
        "Authorization": "Bearer ten",
        "weights": "https://example.org/model?sig=eleven",
        "command": "python train.py --out=/home/dana/run",
        "argv": ["train.py", "--hub-token", "twelve"],
        "/home/dana/tickets": 0.5,
        "share": "\\\\fileserver\\models",
        "scratch": "$HOME/run",
        "volume": "/scratch",
        "resume_from": "runs/acme/checkpoint-500",
    }
    settings = json.loads((folder / "config.json").read_text()) | public
    write_files(folder, {"config.json": json.dumps(settings | private)})
    assert json.loads(contents(copy_of(opened(folder), tmp_path / "copy"))["config.json"]) == settings


@pytest.mark.usefixtures("module_cache")
def test_a_trusted_tokenizers_own_code_is_copied_with_what_it_imports(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "model")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}, "eos_token": "<end>"}
    code = {
        "own.py": "from .parent import Parent\n\nclass Own(Parent): pass\n",
        "parent.py": "from transformers import PreTrainedTokenizerFast as Parent\n",
    }
    write_files(folder, {**code, "tokenizer_config.json": json.dumps(own)})
    expected = contents(folder)
    write_files(folder, PRIVATE)
    assert contents(copy_of(opened(folder, trust_remote_code=True), tmp_path / "copy")) == expected
