"""`serve` of a model or an adapter that was never split, against transformers and PEFT in this process."""

import json
import shutil

import httpx
import pytest
import torch

from holdback import InputError
from holdback.ship.serve import wire
from tests.deployment import deployed
from tests.deployment.deployed import ACME
from tests.support import plain, tiny

PROMPT = [5, 6, 7]


def client_of(url, key=ACME):
    return httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, trust_env=False)


def ask(client, **fields):
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 6, "logprobs": 1, **fields}
    return client.post("/v1/completions", json=body)


def assert_answers_as(network, client):
    output = network.generate(
        input_ids=torch.tensor([PROMPT]), max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    expected = torch.cat(output.logits).log_softmax(-1).amax(-1).tolist()
    assert ask(client).json()["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def adapter(tiny_folder, tmp_path):
    return tiny.save_lora(tiny_folder(), tmp_path / "support", target_modules=["q_proj", "up_proj"])


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_a_model_is_served_as_it_is(family, tiny_folder):
    with deployed.served_model(tiny_folder(family)) as url, client_of(url) as client:
        assert_answers_as(plain.load(tiny_folder(family)), client)


def test_an_adapter_is_served_behind_the_guard_and_its_keys(adapter, tmp_path):
    keys = deployed.write_keys(tmp_path, quota=30)
    with deployed.served_model(tmp_path / "support", keys=keys) as url, client_of(url) as client:
        assert_answers_as(adapter, client)
        assert [each["id"] for each in client.get("/v1/models").json()["data"]] == ["support"]
        assert client.get("/v1/usage").json()["spent"] == 9

        with client_of(url, "not-a-key-of-this-server") as stranger:
            assert ask(stranger).status_code == 401
        assert ask(client, logit_bias={"5": 100}).status_code == 400
        assert client.post(wire.STATES_ROUTE, json={}).status_code in (403, 404)
        listed = ask(client, logprobs=20, max_tokens=1).json()["choices"][0]["logprobs"]["top_logprobs"]
        assert len(listed[0]) == 5
        assert ask(client, prompt=[5] * 30).status_code == 429


def test_an_adapter_whose_base_has_moved_takes_another_and_its_end_tokens(adapter, tiny_folder, tmp_path):
    path = tmp_path / "support" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(tmp_path / "gone")}))
    base = shutil.copytree(tiny_folder(), tmp_path / "base")
    first = adapter(torch.tensor([PROMPT])).logits[0, -1].argmax().item()
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [first]}))

    with pytest.raises(InputError, match="--base"), deployed.served_model(tmp_path / "support"):
        pass
    with deployed.served_model(tmp_path / "support", base=base) as url, client_of(url) as client:
        reply = ask(client).json()

    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("{model} --adapter acme=theirs", "others' weights"),
        ("{model} --accept-leak", "--accept-leak is for a split"),
        ("{model} --public elsewhere", "--public is for a split"),
        ("{halves} --whole", "Give {halves}/private"),
        ("{halves}/private --whole --base other", "--base does nothing with a private bundle"),
        ("./absent", "no folder"),
    ],
)
def test_what_cannot_be_served_is_refused(words, message, command, tiny_folder, halves):
    done = command(f"serve {words.format(model=tiny_folder(), halves=halves())} --port 0")

    assert done.code == 2
    assert message.format(halves=halves()) in done.err
