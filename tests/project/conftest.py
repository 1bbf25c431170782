"""The example in a test's own folder, offline: as it is, or as a tiny stand-in under the same names."""

import shutil
from pathlib import Path

import huggingface_hub as hub
import pytest
import torch

from tests.support import plain, taught

CHECKOUT = Path(__file__).parents[2]
BASE = "distilbert/distilgpt2"
BASE_FILES = ["README.md", "*config.json", "merges.txt", "model.safetensors", "tokenizer.json", "vocab.json"]
REPOSITORY = "models--distilbert--distilgpt2"


def go_offline(cache, monkeypatch):
    """For this process, and those that it starts."""
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def real_example(monkeypatch, tmp_path, tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    (cache / REPOSITORY).symlink_to(Path(hub.snapshot_download(BASE, allow_patterns=BASE_FILES)).parents[1])
    go_offline(cache, monkeypatch)
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")


@pytest.fixture(scope="session")
def stand_ins(trained, tmp_path_factory):
    """A hub cache with a tiny model as distilgpt2, and `examples` with a LoRA that was trained on it."""
    peft = pytest.importorskip("peft")
    root, commit = tmp_path_factory.mktemp("stand-ins"), "a" * 40
    snapshot = shutil.copytree(trained.base, root / "hub" / REPOSITORY / "snapshots" / commit)
    (snapshot / "README.md").write_text("A tiny model.")
    (root / "hub" / REPOSITORY / "refs").mkdir()
    (root / "hub" / REPOSITORY / "refs" / "main").write_text(commit)

    examples = shutil.copytree(CHECKOUT / "examples", root / "examples", ignore=shutil.ignore_patterns("adapter"))
    shutil.copy(trained.data, examples / "data.jsonl")
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, target_modules="all-linear")
    untrained = peft.get_peft_model(plain.load(trained.base), config)
    tuned = taught.teach(untrained, taught.sentences(400, 1, ["takes", "finds", "moves"]), 5e-3)
    tuned.peft_config["default"].base_model_name_or_path = BASE
    tuned.save_pretrained(examples / "adapter", save_embedding_layers=False)
    (examples / "adapter" / "README.md").unlink()
    return root


@pytest.fixture
def small_example(stand_ins, monkeypatch, tmp_path):
    go_offline(stand_ins / "hub", monkeypatch)
    shutil.copytree(stand_ins / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
