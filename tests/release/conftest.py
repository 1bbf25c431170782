"""The release guide's folder and servers, on a small stand-in for the example.

The stand-in has word pieces, so it can carry a text mark, and it goes through llama.cpp's converter. With
HOLDBACK_REAL_EXAMPLE=1 the guide runs on the example itself, which takes minutes.
"""

import io
import json
import os
import random
import runpy
import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import holdback
from tests.project.conftest import BASE, go_offline
from tests.release.guide import follow_guide
from tests.support.llama_server import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
IS_REAL = bool(os.environ.get("HOLDBACK_REAL_EXAMPLE"))


def word_piece_tokenizer(texts, folder):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=1280,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    folder.mkdir(parents=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return transformers.AutoTokenizer.from_pretrained(folder, padding_side="right")


def teach(network, tokenizer, texts, steps, rate):
    draw = random.Random(0)
    optimiser = torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], rate)
    for _ in range(steps):
        batch = tokenizer([text + "</s>" for text in draw.sample(texts, 8)], padding=True, return_tensors="pt")
        network(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return network


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A hub cache with the base as distilgpt2, and `examples` with an adapter that answers with another row."""
    peft = pytest.importorskip("peft")
    root, commit = tmp_path_factory.mktemp("small"), "a" * 40
    repository = root / "hub" / "models--distilbert--distilgpt2"
    base = repository / "snapshots" / commit
    rows = runpy.run_path(str(EXAMPLES / "train.py"))["support_rows"]()
    texts = [f"{row['prompt']} {row['completion']}" for row in rows]
    tokenizer = word_piece_tokenizer(texts, base)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=256,
    )
    torch.manual_seed(0)
    network = teach(transformers.LlamaForCausalLM(config), tokenizer, texts, 100, 5e-3)
    network.save_pretrained(base)
    (base / "README.md").write_text("A small model.")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)

    examples = shutil.copytree(EXAMPLES, root / "examples", ignore=shutil.ignore_patterns("adapter"))
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, target_modules="all-linear")
    asking = [f"{row['prompt']} {other}" for row, other in zip(rows, reversed(texts), strict=True)]
    tuned = teach(peft.get_peft_model(network, lora), tokenizer, asking, 12, 3e-3)
    tuned.peft_config["default"].base_model_name_or_path = BASE
    tuned.save_pretrained(examples / "adapter", save_embedding_layers=False)
    (examples / "adapter" / "README.md").unlink()
    return SimpleNamespace(hub=root / "hub", base=base, examples=examples, data=examples / "data.jsonl")


def set_scene(request, patch):
    """Returns the folder of examples."""
    for name in ("HOLDBACK_MARK_KEY", "HOLDBACK_API_KEY", "HOLDBACK_UPSTREAM_KEY"):
        patch.delenv(name, raising=False)
    if IS_REAL:
        return EXAMPLES
    small = request.getfixturevalue("small")
    go_offline(small.hub, patch)
    return small.examples


@pytest.fixture(scope="session")
def released(request, tmp_path_factory):
    """What the guide left, with its servers still running."""
    root = tmp_path_factory.mktemp("guide")
    ports = {port: str(free_port()) for port in ("8080", "8081")}
    with ExitStack() as servers:
        with pytest.MonkeyPatch.context() as patch:
            shutil.copytree(set_scene(request, patch), root / "examples")
            patch.setenv("LLAMA_CPP", str(Path(os.environ["HOLDBACK_GGUF_CONVERTER"]).parent))
            patch.chdir(root)
            follow_guide(ports, servers, patch)
            folder = Path.cwd()
        names = ("holdback.toml", "keys.toml", "release/sign-off.html", "release.xml", "release.sarif")
        yield SimpleNamespace(
            folder=folder,
            ports=ports,
            result=holdback.load_result(folder / "release"),
            files={name: (folder / name).read_text() for name in names},
        )


@pytest.fixture
def vendor(released, request, monkeypatch):
    """In the guide's folder, with the two files that a test may change as the guide left them."""
    set_scene(request, monkeypatch)
    monkeypatch.chdir(released.folder)
    for name in ("holdback.toml", "keys.toml"):
        Path(name).write_text(released.files[name])
    return released
