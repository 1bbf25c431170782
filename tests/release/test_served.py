"""Customers of `holdback serve`: one with an adapter of their own, and one of a split."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from fastapi import FastAPI

import holdback
from holdback.core.option_groups import LoadOptions
from holdback.core.run import Run
from holdback.decide.check import run as checking
from holdback.decide.check.options import CheckOptions
from holdback.decide.release.run import refuse_crossed_layers
from holdback.guarding.keys_editing import editing
from holdback.guarding.sealed import seal
from holdback.model.added_lora import AddedLora
from holdback.model.opening import open_model
from tests.deployment.deployed import served, served_model
from tests.guard.servers import running
from tests.project.conftest import go_offline
from tests.release.guide import NEXT_YEAR
from tests.release.made_up import assessment
from tests.support.made_up import distillation

ACCEPT = f'accept = {{ by = "Security", until = {NEXT_YEAR} }}'


@pytest.fixture(autouse=True)
def _in_a_folder_with_keys(tmp_path, monkeypatch):
    for name in ("HOLDBACK_MARK_KEY", "HOLDBACK_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    holdback.customer_add("acme")


def admit(lora, fingerprint, *, retrained):
    with editing(Path("keys.toml")) as document:
        sealed = seal(document.path, "acme", functools.partial(lora.save, base_name="base"), fingerprint, retrained)
        document.set("acme", "adapter", sealed.fields())


@pytest.mark.needs("llama.cpp", "gguf-converter")
def test_a_customer_is_judged_with_their_adapter_in_place(small, released, monkeypatch):
    go_offline(small.hub, monkeypatch)
    model = open_model(str(small.examples / "adapter"), LoadOptions())
    torch.manual_seed(0)
    lora = AddedLora({"model.layers.1.mlp.down_proj": (0.5 * torch.randn(4, 128), 0.5 * torch.randn(64, 4))})
    admit(lora, model.summary.fingerprint, retrained=True)

    with served_model(small.examples / "adapter", keys="keys.toml", mark=released.folder / "text-mark") as url:
        Path("holdback.toml").write_text(f'[customers.acme]\ndeployment = "api"\nurl = "{url}"\n{ACCEPT}')
        result = holdback.check(small.examples / "adapter", data=small.data, rate=1000, max_requests=1)
        (acme,) = result.customers
        assert (acme.obstacles, acme.traceable, acme.adapter.standing) == (("inconclusive",), True, "retrained")
        assert acme.server_evidence.resemblance.unlike == 0
        # Their model is much further from the base than the one that the guide's customers get.
        plain = released.result.checks[1].distillation
        assert result.checks[0].distillation.start_divergence > 1.5 * plain.start_divergence


def test_an_adapter_that_was_admitted_for_another_model_is_not_judged(trained):
    admit(AddedLora({"model.layers.1.mlp.down_proj": (torch.ones(1, 64), torch.ones(32, 1))}), "0" * 64, retrained=True)
    with served_model(trained.victim) as url:
        Path("holdback.toml").write_text(f'[customers.acme]\ndeployment = "api"\nurl = "{url}"\n{ACCEPT}')
        (acme,) = holdback.check(trained.victim, rate=1000, max_requests=1).customers
    assert {"open", "unjudged-adapter"} <= set(acme.obstacles)
    assert "another model" in acme.adapter.problem


@pytest.mark.parametrize("known_from", ["keys", "server"])
def test_naming_an_adapter_as_the_served_model_does_not_get_it_past_admission(trained, known_from):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(trained.base)
    peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules="all-linear")).save_pretrained("released")
    models = [{"id": "base", "parent": None}]
    if known_from == "keys":
        holdback.customer_set("acme", adapters="other-lora")
    else:
        models.append({"id": "other-lora", "parent": "base"})
    server = FastAPI()
    server.get("/v1/models")(lambda: {"data": models})

    with running(server) as url:
        table = f'[customers.acme]\ndeployment = "api"\nurl = "{url}/v1"\nserved_model = "other-lora"'
        Path("holdback.toml").write_text(table)
        (acme,) = holdback.check("./released", rate=1000).customers
    assert (acme.adapter.name, "unjudged-adapter" in acme.obstacles) == ("other-lora", True)


@pytest.mark.parametrize(("plain", "verdict"), [(0.3, "holds"), (0.7, "leaks")])
def test_an_adapter_that_makes_copying_harder_earns_no_holds(plain, verdict, monkeypatch):
    def train_students(evidence, _run, served):
        evidence.distillation = distillation({500: 0.15, 2000: 0.25 if served else plain})

    holdback.customer_set("acme", quota=2000)
    monkeypatch.setattr(checking, "_check_server", lambda *_: None)
    monkeypatch.setattr(checking, "_check_price", train_students)
    options = CheckOptions.of({"model": "model", "deployment": "api", "url": "http://127.0.0.1:1", "keys": "keys.toml"})
    result = checking.run_check(options, Run(), served=lambda model: model)
    assert [each.verdict for each in result.assessment.requirements if each.kind == "answers"] == [verdict]


def test_layers_that_two_customers_could_put_together_are_refused():
    def hosted(*layers):
        return replace(assessment("hosted", base_equality="holds"), private_layers=layers)

    refuse_crossed_layers({"ann": hosted(0), "bob": hosted(0, 1), "cy": assessment("whole", weights="leaks")})
    with pytest.raises(holdback.InputError, match="ann, bob"):
        refuse_crossed_layers({"ann": hosted(0, 1), "bob": hosted(1, 2), "cy": None})


def test_a_split_is_traced_in_its_hidden_states_and_its_published_layers_are_judged_apart(trained):
    shutil.copytree(trained.victim, "model")
    holdback.split("model", private="0", accept_leak=True, no_base=True, out="halves")
    table = '[customers.acme]\ndeployment = "split"\ncopy = "halves/public"\nurl = "{}"\n'

    def check(url):
        Path("holdback.toml").write_text(table.format(url) + ACCEPT)
        flags = {"base": trained.base, "data": trained.data, "scoring_rows": 16, "max_tokens": 32, "out": "run"}
        return holdback.check("model", rate=1000, **flags).customers[0]

    with served(Path("halves"), keys="keys.toml", mark=True) as url:
        acme = check(url)
    assert (acme.traceable, acme.obstacles) == (True, ("published-layers",))

    shutil.copytree("halves/private", "halves/public/private")
    with served(Path("halves"), keys="keys.toml") as url:
        assert {"untraced", "other-weights"} <= set(check(url).obstacles)
