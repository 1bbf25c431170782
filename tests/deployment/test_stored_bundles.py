"""Bundles, an adapter and a usage file that released formats wrote. They must open for ever."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch

import holdback
from holdback.core.results import FORMAT_VERSION
from holdback.ship.bundles import checksum, read_manifest
from tests.deployment import deployed
from tests.support import plain
from tests.support.stored import STORED

HALVES, ADAPTER = deployed.RELEASED, STORED / "format-1" / "tune" / "adapter"


def test_they_join_serve_and_load(tmp_path):
    joined = holdback.join(HALVES / "public", HALVES / "private", out=tmp_path)
    assert joined.model.fingerprint == holdback.load_result(HALVES).model.fingerprint
    whole, keys = plain.load(tmp_path / "model"), deployed.write_keys(tmp_path, quota=1000)
    shutil.copy(HALVES / "keys.toml.usage", tmp_path)

    with deployed.served(HALVES, keys=keys) as url:
        assert deployed.tokens_left(HALVES, url) == 877
        model = holdback.load(HALVES / "public", url, api_key=deployed.ACME, device="cpu")
        deployed.assert_generates_alike(model, whole, deployed.prompts())

    with deployed.served(HALVES, whole=True, adapter=(f"a={ADAPTER}",)) as url, deployed.raw_client(HALVES, url) as raw:
        asked = {"model": "a", "prompt": [5, 6], "temperature": 0, "max_tokens": 1, "logprobs": 1}
        found = raw.post("/v1/completions", json=asked).json()["choices"][0]["logprobs"]["token_logprobs"]
    logits = peft.PeftModel.from_pretrained(whole, ADAPTER)(torch.tensor([[5, 6]])).logits
    assert found == pytest.approx([logits[0, -1].log_softmax(-1).max().item()], abs=1e-5)


def test_a_hardened_splits_result_and_manifest_keep_their_equality():
    folder = STORED / "format-1" / "split-hardened"
    result, manifest = holdback.load_result(folder), read_manifest(folder / "public" / "holdback.json")

    assert (result.assessment.verdict, result.hosted_assessment.verdict) == ("inconclusive", "holds")
    # Only the result says that the owner named the base.
    assert manifest.base_equality == replace(result.base_equality, public="unknown", ground="unrecorded")
    assert result.base_equality.public == "yes"
    assert manifest.base_equality.equal


def test_a_tune_that_stopped_after_its_weights_writes_its_result_in_todays_format(tmp_path):
    result = json.loads((ADAPTER.parent / "result.json").read_text())
    note = {"result": result, "manifest_sha256": checksum(ADAPTER / "holdback.json")}
    shutil.copytree(ADAPTER, tmp_path / "adapter")
    (tmp_path / "holdback-state" / "tuned").mkdir(parents=True)
    (tmp_path / "holdback-state" / "tuned" / "adapter.json").write_text(
        json.dumps({"format_version": 1, "content": note})
    )

    finished = holdback.tune(**result["settings"], out=tmp_path)

    assert finished == holdback.load_result(ADAPTER.parent) == holdback.load_result(tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["format_version"] == FORMAT_VERSION


def test_the_halves_of_format_2_join(tmp_path):
    halves = STORED / "format-2" / "split"
    joined = holdback.join(halves / "public", halves / "private", out=tmp_path)
    assert joined.model.fingerprint == holdback.load_result(halves).model.fingerprint
