"""A new attack or defence is one class and one registration."""

import re
import textwrap
from pathlib import Path

import pytest

import holdback
from holdback.attacks.attack import ATTACKS, Attack, ChosenQueries, Stage
from holdback.data import Example
from holdback.defences.defence import DEFENCES, Defence
from holdback.defences.records import TraceRecord


@pytest.fixture(autouse=True)
def forget_plug_ins(monkeypatch):
    for registry in (ATTACKS, DEFENCES):
        monkeypatch.setattr(registry, "_classes", {kind.name: kind for kind in registry})


def install(folder, monkeypatch, entry_points):
    (info := folder / "toy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(textwrap.dedent(entry_points))
    monkeypatch.syspath_prepend(folder)


def test_a_registered_attack_and_defence_are_in_the_result_and_on_the_page(verify, tmp_path):
    @ATTACKS.register
    class Toy(Attack):
        name, description = "toy", "a toy's <wits>"

        def stages(self, access):
            return [Stage(1e-2, access.public.private), Stage(1e-3, lora_rank=2)]

    @DEFENCES.register
    class Halved(Defence):
        name, description, needs_customer = "halved", "halves the boundary", True

        def perturb(self, layer, states, ids):
            return states / 2

        def examine(self, surrogate):
            size = float(sum(each.detach().norm() for each in surrogate.layers[0].layer(0).parameters()))
            return [TraceRecord(test="toy test", customer=self.customer, z=size, p_value=0.001, found=True)]

    result = verify(private=0, attacks="toy", defence="halved", customer="ann", budget=600, seeds=2, out=tmp_path)
    (attack,) = result.attacks
    assert (attack.name, result.defence, result.defence_cost.divergence > 0) == ("toy", "halved", True)
    assert [(record.customer, record.seed) for record in attack.traces] == [("ann", 0), ("ann", 1)]
    assert attack.traces[0].z != attack.traces[1].z
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("&lt;wits&gt;", "halves the boundary", "toy test"))

    del ATTACKS._classes["toy"], DEFENCES._classes["halved"]
    assert holdback.load_result(tmp_path) == result


def test_the_example_in_the_docs_works_through_entry_points(verify, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/verify.md").read_text()
    (tmp_path / "my_package.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    toml = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    install(tmp_path, monkeypatch, toml.replace("project.entry-points.", "").replace('"', ""))

    result = verify(private=0, attacks="neighbour", defence="clipped", budget=600, out=tmp_path / "run")
    assert (result.attacks[0].name, result.defence) == ("neighbour", "clipped at 3")
    assert result.attacks[0].curve[-1].divergence < result.attacks[0].curve[0].divergence
    assert "neighbour" in (tmp_path / "run/report.html").read_text()


def test_a_broken_plug_in_is_named(verify, tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "[holdback.attacks]\nlost = no_such_package:Lost")
    with pytest.raises(holdback.InputError, match="plug-in no_such_package:Lost cannot be loaded"):
        verify(private=0)


@pytest.mark.parametrize(("traits", "cause"), [({}, "has no name"), ({"name": "toy", "base": True}, "base = True")])
def test_a_plug_in_with_a_wrong_trait_is_refused_before_any_run(traits, cause):
    with pytest.raises(holdback.InputError, match=cause):
        ATTACKS.register(type("Toy", (Attack,), traits))


def test_no_plug_in_can_stand_in_for_a_built_in():
    with pytest.raises(holdback.InputError, match="Two classes claim to be the attack boundary"):
        ATTACKS.register(type("Weak", (Attack,), {"name": "boundary"}))


def test_no_attack_can_choose_more_queries_than_its_budget(verify):
    @ATTACKS.register
    class Greedy(Attack):
        name = "greedy"

        def stages(self, access):
            more = ChosenQueries(tuple(Example((2, 3, token), 0) for token in range(250)), "")
            return [Stage(1e-2, (0,), share=0.5), Stage(1e-2, (0,), choose=lambda *_: more)]

    with pytest.raises(PermissionError, match="more queries than its budget"):
        verify(private=0, attacks="greedy", budget=400)
