"""A folder that cannot be opened is refused in one line, with its true cause."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support import plain, tiny
from tests.support.refusals import assert_refused


def configure(**fields):
    def change(folder):
        config = folder / "config.json"
        config.write_text(json.dumps({**json.loads(config.read_text()), **fields}))

    return change


def only(*names):
    def change(folder):
        for path in folder.iterdir():
            path.unlink()
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("{}")

    return change


def overwrite(name, text):
    return lambda folder: (folder / name).write_text(text)


def shard_then(damage):
    def change(folder):
        network = plain.load(folder)
        (folder / "model.safetensors").unlink()
        tiny.save(network, folder, max_shard_size="40KB")
        damage(sorted(folder.glob("*.safetensors"))[1])

    return change


def without_index(damage):
    def change(folder):
        shard_then(damage)(folder)
        (folder / "model.safetensors.index.json").unlink()

    return change


FOLDERS = {
    "encoder": (configure(model_type="bert"), "is an encoder .bert.*decoder-only"),
    "encoder-decoder": (overwrite("config.json", '{"model_type": "t5"}'), "encoder-decoder.*decoder-only"),
    "vision": (overwrite("config.json", '{"model_type": "vit"}'), "not a causal language model"),
    "unknown type": (configure(model_type="nonesuch"), "does not know the model type.*model_type"),
    "bad field": (configure(hidden_size="wide"), "config.json.*not valid"),
    "broken config": (overwrite("config.json", "{"), "not a JSON object.*Restore"),
    "adapter": (only("adapter_config.json", "adapter_model.safetensors"), "neither PEFT nor MLX wrote"),
    "run folder": (only("checkpoint-9/config.json", "checkpoint-10/config.json"), "Give one of them.*checkpoint-10"),
    "no weights": (lambda f: (f / "model.safetensors").rename(f / "training_args.bin"), "has no model.safetensors"),
    "gguf": (only("model.Q4_K_M.gguf"), "GGUF.*converted from"),
    "empty": (only(), "no config.json.*save_pretrained"),
    "pickle": (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickle.*--allow-pickle"),
    "lfs": (overwrite("model.safetensors", "version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
    "cut-off shard": (shard_then(lambda shard: os.truncate(shard, 9000)), "00002.*cut off.*download it again"),
    "missing shard": (shard_then(Path.unlink), "00002.*missing.*download it again"),
    "missing shard and index": (without_index(Path.unlink), "model-00002-of-.*missing"),
    "two sets of shards": (
        without_index(lambda shard: shutil.copy(shard, shard.with_name("model-00001-of-00099.safetensors"))),
        "two sets of shards",
    ),
    "another name": (
        lambda f: (f / "model.safetensors").rename(f / "best.safetensors"),
        "only best.safetensors.*rename",
    ),
    "no tokenizer": (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "tokenizer.*--tokenizer"),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder_that_cannot_be_scored(command, tiny_folder, tmp_path, case):
    change, message = FOLDERS[case]
    change(folder := shutil.copytree(tiny_folder(), tmp_path / "model"))
    assert_refused(command(f"plan {folder} --quiet"), message)
