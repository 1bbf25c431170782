"""Servers on loopback, and comparisons of a split model with the whole one."""

import contextlib
import json
import shutil

import httpx
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from holdback.core.progress import SILENT
from holdback.ship.bundles import read_manifest
from holdback.ship.serve import wire
from holdback.ship.serve.app import serving
from holdback.ship.serve.options import ServeOptions
from tests.guard.servers import running
from tests.support.stored import STORED

ACME, BOLT = "acme-key-for-tests-0001", "bolt-key-for-tests-0002"
RELEASED = STORED / "format-1" / "split"


@contextlib.contextmanager
def served(halves, port=0, tls=None, **flags):
    flags = {"accept_leak": not flags.get("whole"), **flags}
    with served_model(halves / "private", port, tls, **flags) as url:
        yield url


@contextlib.contextmanager
def served_model(model, port=0, tls=None, **flags):
    settings = ServeOptions.of({"private": model, "device": "cpu", **flags})
    with serving(settings, SILENT) as app, running(app, port, **(tls or {})) as url:
        yield url


def changed_copy(folder, target, change):
    tensors = load_file(shutil.copytree(folder, target) / "model.safetensors")
    save_file(change({name: value.clone() for name, value in tensors.items()}), target / "model.safetensors")
    return target


def write_keys(folder, quota=10**9, acme_adapters=()):
    path = folder / "keys.toml"
    acme = f'[acme]\nkey = "{ACME}"\nquota = {quota}\nadapters = {json.dumps(list(acme_adapters))}\n'
    path.write_text(f'{acme}\n[bolt]\nkey = "{BOLT}"\nquota = 1_000_000\n')
    return str(path)


def raw_client(halves, url, key=None):
    headers = {wire.SPLIT_HEADER: read_manifest(halves / "public" / "holdback.json").split_id}
    headers |= {"authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, verify=False)


def tokens_left(halves, url, key=ACME):
    with raw_client(halves, url, key) as client:
        return client.get(wire.ABOUT_ROUTE).json()["tokens_left"]


def prompts(padding=(0, 4), length=9, seed=0, device="cpu"):
    """Rows padded on the left, longer than the tiny models' sliding windows."""
    ids = torch.randint(2, 258, (len(padding), length), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def generate(network, inputs, tokens=5, **options):
    torch.manual_seed(0)
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    return network.generate(**inputs, **lengths, output_logits=True, return_dict_in_generate=True, **options)


def assert_same(found, expected):
    """Logits as well as tokens: a wrong cache often leaves the tokens as they were."""
    assert found.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(torch.stack(found.logits), torch.stack(expected.logits), atol=1e-4, rtol=0)


def assert_generates_alike(split, whole, inputs, **options):
    assert_same(generate(split, inputs, **options), generate(whole, inputs, **options))


def write_rows(path, count=60):
    """A task that a tiny model can learn in a few steps."""
    rows = [{"prompt": f"{number} is", "completion": " odd" if number % 2 else " even"} for number in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenizer_of(halves, **options):
    return AutoTokenizer.from_pretrained(halves / "public", **options)
