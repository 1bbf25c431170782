"""Only a base that the hub or the owner says is public earns "holds", or is published."""

import json
import random
import shlex
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import holdback
from holdback import InputError, LeakError
from holdback.auditing.options import AuditOptions
from holdback.auditing.served import open_served
from holdback.auditing.server.public_head import find_public_head, open_weights
from holdback.core.codec import Settings, encode
from holdback.core.progress import SILENT
from holdback.decide.joining import assess_run
from holdback.model.bases import find_ancestors
from holdback.model.source import locate
from holdback.reports import report_of
from tests.support import made_up, tiny
from tests.support.gguf_files import saved_both_ways
from tests.support.refusals import assert_refused
from tests.support.students import write_keys

BRIEF = {"private": 0, "train_tokens": 64, "learning_rate": 1e-3, "scoring_rows": 2, "max_tokens": 16, "device": "cpu"}


class Attacked(Exception):
    pass


@pytest.fixture
def no_attacks(monkeypatch):
    """The comparison did not decide. Attacks that train are too slow to repeat for each case."""

    def stop(*_):
        raise Attacked

    monkeypatch.setattr("holdback.decide.check.run.run_verification", stop)


def hosted(model, **flags):
    with tempfile.TemporaryDirectory() as folder:
        keys = write_keys(Path(folder))
        return holdback.check(model, deployment="hosted", private=0, keys=keys, device="cpu", **flags)


def checks(assessment):
    return {each.check for each in assessment.requirements}


def tensors_in(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def publishes(folder, base):
    """Whether a public bundle, or a whole model but for layer 0, is the base's."""
    ours, theirs = tensors_in(folder), tensors_in(base)
    assert ours
    return all(torch.equal(ours[key], theirs[key]) for key in ours if ".layers.0." not in key)


def test_each_ancestor_says_who_named_it_and_whether_it_is_public(hub, tuned, tiny_folder, tmp_path):
    hub.add("lab/open", tuned(tiny_folder(), "open", [1], "lab/older"), "gated")
    hub.add("me/first", tuned(tiny_folder(), "first", [2], "[lab/open, lab/gone]"), "private")
    second = tuned(tiny_folder(), "second", [3], "me/first")
    tiny.save_lora(second, tmp_path / "adapter", target_modules=["q_proj"])

    found = find_ancestors(locate(str(tmp_path / "adapter")), [str(tiny_folder())])

    assert [(each.name, each.named_by, each.public) for each in found.ancestors] == [
        (str(tiny_folder()), "owner", "yes"),
        (str(second), "adapter", "unknown"),
        ("me/first", "card", "no"),
        ("lab/open", "card", "yes"),
        ("lab/gone", "card", "no"),
    ]
    assert found.unread == ()


@pytest.mark.parametrize(
    ("visibility", "state", "verdict"),
    [
        ("public", "online", "holds"),
        ("gated", "online", "holds"),
        ("private", "online", "inconclusive"),
        ("public", "offline", "inconclusive"),
        ("public", "failing", "inconclusive"),
    ],
)
def test_a_hub_base_is_public_only_if_the_hub_says_so(hub, tuned, tiny_folder, visibility, state, verdict):
    hub.fill_cache(hub.add("lab/base", tiny_folder(), visibility))
    model = tuned(tiny_folder(), "model", [0], "lab/base")
    hub.set_state(state)

    result = hosted(model)

    assert (result.verdict, result.verification) == (verdict, None)
    assert ("could not ask" in result.assessment.reason) == (state != "online")
    assert hosted(model, base="lab/base").verdict == "holds"


@pytest.mark.parametrize("card", [None, "lab/gone"])
def test_an_adapter_on_the_owners_own_stage_is_not_passed_hardened_or_split(hub, tuned, tiny_folder, tmp_path, card):
    stage = tuned(tiny_folder(), "stage", [0, 1, 2, 3], card)
    tiny.save_lora(stage, adapter := tmp_path / "adapter", target_modules=["q_proj"], layers_to_transform=[0])

    result = hosted(adapter)

    assert (result.verdict, "unconfirmed-base" in checks(result.assessment)) == ("inconclusive", True)
    with pytest.raises(InputError, match="not known to be public"):
        holdback.harden(adapter, out=tmp_path / "hardened", **BRIEF)
    with pytest.raises(LeakError, match="not known to be public"):
        holdback.split(adapter, private=0, out=tmp_path / "halves")
    assert not list(tmp_path.glob("ha*/*/*.safetensors"))


def test_harden_goes_past_a_private_stage_to_the_public_base(hub, tuned, tiny_folder, tmp_path):
    hub.add("lab/base", tiny_folder())
    model = tuned(tuned(tiny_folder(), "stage", [1, 2], "lab/base"), "model", [0], tmp_path / "stage")

    result = holdback.harden(model, out=tmp_path / "hardened", **BRIEF)

    assert publishes(tmp_path / "hardened" / "model", tiny_folder())
    assert "--base" not in report_of(result).command
    assert hosted(tmp_path / "hardened" / "model").verdict == "holds"


def test_tuning_from_a_folder_needs_the_owners_word_which_the_next_command_repeats(trained, command, tmp_path):
    flags = {**BRIEF, "from_base": True, "data": trained.data, "out": tmp_path / "hardened"}
    with pytest.raises(InputError, match="not known to be public"):
        holdback.harden(trained.base, **flags)
    result = holdback.harden(trained.base, base=trained.base, **flags)
    assert command(report_of(result).command.removeprefix("holdback ")).code == 0


def test_a_private_stage_is_no_baseline_so_its_loss_is_a_leak(trained, tuned):
    """Beside the stage, the release would seem to give away next to nothing."""
    model = tuned(trained.victim, "model", [0], trained.victim)
    flags = {"budget": 3000, "scoring_rows": 12, "data": trained.data}

    result = hosted(model, base=trained.base, **flags)

    assert [each.name for each in result.verification.ancestry.ancestors] == [str(trained.base), str(trained.victim)]
    assert (result.verdict, result.verification.attacks[-1].base) == ("leaks", str(trained.base))


def test_a_model_is_never_its_own_base(hub, tuned, tiny_folder, command, tmp_path):
    model = tuned(tiny_folder(), "model", [0])
    (tmp_path / "link").symlink_to(model)
    hub.add("me/model", model)
    copy = tuned(model, "copy", [])
    for name, base in [(model, "./link"), ("me/model", "me/model@main"), (model, "me/model"), (model, copy)]:
        for line in ("check --deployment hosted", "split", "harden"):
            assert_refused(command(f"{line} {name} --private 0 --base {base} --quiet"), "its own base")
    assert_refused(command(f"audit {model} --base {copy} --quiet"), "its own base")
    # No request is sent, so nothing need listen there.
    assert_refused(
        command(f"check {model} --deployment api --url http://127.0.0.1:1 --base {copy} --quiet"), "its own base"
    )


def test_a_gguf_file_is_not_the_base_of_its_own_checkpoint(tmp_path):
    both = saved_both_ways(tmp_path, 32)
    for weights, base in [(both.file, both.checkpoint), (both.checkpoint, both.file), (both.file, both.file)]:
        with pytest.raises(InputError, match="its own base"):
            holdback.audit("http://127.0.0.1:1", weights=weights, base=base)


@pytest.mark.parametrize("visibility", ["public", "private"])
def test_a_head_is_public_in_the_base_that_an_adapter_names_if_the_hub_says_so(hub, tiny_folder, tmp_path, visibility):
    tiny.save_lora(tiny_folder(), adapter := tmp_path / "adapter", target_modules=["q_proj"])
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = hub.add("lab/base", tiny_folder(), visibility)
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    (adapter / "README.md").unlink()
    settings = AuditOptions.of({"target": "http://127.0.0.1:1", "weights": str(adapter)})
    weights = open_weights(str(adapter), settings, SILENT)

    head = find_public_head(weights, open_served(weights, settings.loading, SILENT)[0], (), settings, SILENT)

    expected = (True, "lab/base", "holds") if visibility == "public" else (None, None, "leaks")
    assert (head.is_public, head.base, holdback.audit(adapter).verdict) == expected


def test_a_card_that_names_the_model_itself_earns_nothing(hub, tuned, tiny_folder, no_attacks):
    hub.add("me/model", tiny_folder())
    with pytest.raises(Attacked):
        hosted(tuned(tiny_folder(), "model", [], "me/model"))


@pytest.mark.parametrize("state", ["offline", "failing"])
def test_a_cache_without_the_card_is_not_taken_for_a_model_without_a_base(hub, tuned, tiny_folder, tmp_path, state):
    hub.fill_cache(hub.add("me/model", tuned(tiny_folder(), "model", [0, 1], "lab/base"), "private"))
    hub.set_state(state)

    for flags in ({}, {"no_base": True}):
        with pytest.raises(LeakError, match="could not ask the hub"):
            holdback.split("me/model", private=0, out=tmp_path / "halves", **flags)
    run = made_up.verification(base="unasked")
    assert (run.verdict, "hub-not-asked" in checks(run.assessment)) == ("inconclusive", True)


def test_a_model_that_the_hub_once_said_has_no_card_has_none_offline(hub, tiny_folder):
    hub.add("me/model", tiny_folder())
    assert find_ancestors(locate("me/model")).unread == ()
    hub.set_state("offline")
    assert find_ancestors(locate("me/model")).unread == ()


def test_the_hubs_failures_are_told_by_their_cause(hub, tiny_folder, command):
    hub.fill_cache(hub.add("me/model", tiny_folder()), leave_out=["*.safetensors"])
    assert_refused(command("plan me/typo --quiet"), r"\(it has no such model, or none that you may see\)")
    hub.set_state("offline")
    assert_refused(command("plan me/model --quiet"), "The cache has no model.safetensors of me/model.*could not ask")


def stored_by_the_first_release(result, folder):
    """It recorded neither the ancestors nor whether a base is public."""

    def without(value):
        if not isinstance(value, dict):
            return value
        added = ("ancestry", "conditions", "public", "ground", "public_base")
        return {key: without(item) for key, item in value.items() if key not in added}

    folder.mkdir()
    content = without(encode(result)) | {"format_version": 1}
    if result.kind == "verify":
        content |= {"copiers": content.pop("attacks"), "relative": content.pop("base")}
    (folder / "result.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("equality", [None, made_up.equality()])
@pytest.mark.parametrize(("base", "code"), [(None, 3), ("owner/base", 0)])
def test_an_old_result_holds_only_if_its_owner_named_the_base(tiny_folder, command, tmp_path, equality, base, code):
    model = holdback.check(tiny_folder(), deployment="whole").model
    result = made_up.verification(model=model, equality=equality, deployment="hosted")
    assert result.verdict == "holds"
    result = replace(result, attacks=tuple(replace(each, curve=()) for each in result.attacks))
    stored_by_the_first_release(
        replace(result, settings=Settings(**vars(result.settings) | {"base": base})), tmp_path / "old"
    )

    assert command("report old --exit-code").code == code
    # `split` repeats a comparison that it is to rely on, and this made-up base cannot be opened.
    passed = 2 if equality else 0
    assert command(f"split {tiny_folder()} --private 0 --verified old --out halves").code == (1 if code else passed)


@pytest.mark.parametrize(("base", "verdict"), [("./model/", "inconclusive"), ("lab/base", "holds")])
def test_an_old_audit_that_took_the_model_for_its_base_does_not_hold(tmp_path, base, verdict):
    audit = made_up.audit("holds", revision=99)
    audit = replace(
        audit,
        settings=Settings(**vars(audit.settings) | {"weights": "model", "base": base}),
        server_findings=replace(audit.server_findings, head_is_public=True),
    )
    (assessment,) = assess_run(holdback.load_result(stored_by_the_first_release(audit, tmp_path / "old")))
    assert assessment.verdict == verdict


@dataclass
class Chain:
    model: Path
    vouched: str | None
    """The owner's `--base`."""
    public: dict
    """The folders of the ancestors that are really public, by name."""
    names_a_base: bool

    def is_public(self, folder):
        return any(publishes(folder, each) for each in self.public.values())


def made_up_chain(seed, hub, tuned, root):
    chooser, folder, name, public = random.Random(seed), root, None, {}
    for step in range(chooser.randint(1, 3)):
        place = chooser.choice(["folder", "public", "gated", "private"])
        layers = chooser.choice([[0], [1], [0, 2]])
        folder = tuned(folder, f"stage{step}", layers, name if chooser.random() < 0.8 else None)
        name = str(folder) if place == "folder" else hub.add(f"lab/stage{step}", folder, place)
        if place != "folder":
            hub.fill_cache(name, chooser.choice([["README.md"], []]))
        # A folder may be a copy of a public model. An honest owner vouches for nothing else.
        if place in ("public", "gated") or (place == "folder" and chooser.random() < 0.3):
            public[name] = folder
    parent = chooser.choice([name, name, name, name, None, folder.with_name("model")])
    model = tuned(folder, "model", chooser.choice([[0], [0], [0], [0, 3]]), parent)
    hub.set_state(chooser.choice(["online", "online", "online", "offline", "failing"]))
    vouched = chooser.choice(sorted(public)) if public and chooser.random() < 0.4 else None
    return Chain(model, vouched, public, parent == name or vouched is not None)


@pytest.mark.parametrize("seed", range(24))
def test_only_a_public_ancestors_tensors_hold_or_are_published(seed, hub, tuned, tiny_folder, tmp_path, no_attacks):
    chain, public = made_up_chain(seed, hub, tuned, tiny_folder()), tmp_path / "halves" / "public"
    holds, written = False, None
    with suppress(Attacked):
        holds = hosted(chain.model, base=chain.vouched).verdict == "holds"
    with suppress(LeakError):
        written = holdback.split(chain.model, private=0, base=chain.vouched, device="cpu", out=public.parent)

    assert holds == (written is not None and written.hosted_assessment.verdict == "holds")
    assert public.exists() == (holds or not chain.names_a_base)
    if holds:
        assert chain.is_public(public)
    if chain.vouched and publishes(chain.model, chain.public[chain.vouched]):
        assert holds


@pytest.mark.parametrize("seed", range(8))
def test_the_commands_that_plan_prints_run_and_publish_only_a_public_ancestor(
    seed, hub, tuned, trained, command, tmp_path
):
    chain = made_up_chain(seed, hub, tuned, trained.base)
    quick = {"data": trained.data, "samples": 8, "seeds": 1, "max_tokens": 16, "fit_tokens": 0, "device": "cpu"}
    plan = holdback.plan(chain.model, base=chain.vouched, distil_tokens=0, **quick)
    faster = {
        "harden": "--private 0 --train-tokens 64 --learning-rate 0.001 --scoring-rows 2",
        "plan": "--samples 8 --seeds 1 --fit-tokens 0 --distil-tokens 0",
        "split": "",
    }

    for line in (line for each in plan.recommendations for line in (each.command, *each.then, *each.fallback)):
        words = shlex.split(line)
        assert {after for before, after in pairwise(words) if before == "--base"} <= {chain.vouched}
        if words[1] in faster:
            done = command(f"{shlex.join(words[1:])} {faster[words[1]]}")
            assert done.code == 0, done.err

    assert all(map(chain.is_public, tmp_path.glob("holdback-runs/*/public")))
