"""When `serve` starts, and what it tells the owner."""

import json
from dataclasses import replace

import pytest

import holdback
from holdback import InputError
from holdback.core.codec import to_json
from holdback.decide.check.options import CheckOptions
from holdback.decide.check.result import CheckResult
from holdback.decide.policy import ThreatModel
from holdback.ship.bundles import read_manifest
from holdback.ship.serve.options import ServeOptions
from holdback.ship.serve.preflight import preflight
from tests.deployment import deployed
from tests.support import made_up

WITHOUT_BASE = ThreatModel(deployment="split").required_attacks


def attacks(names=made_up.SUITE, leaking=(), **changes):
    def one(name):
        figures = {"query_tokens": 600, "tokens_to_copy": 450 if name in leaking else None, **changes}
        return made_up.attack(name, "leaks" if name in leaking else "holds", **figures)

    return [*map(one, names)]


@pytest.fixture(scope="module")
def manifest(halves):
    return read_manifest(halves() / "private" / "holdback.json")


@pytest.fixture
def verification(manifest):
    def make(tried=None, **flags):
        return made_up.verification(tried or attacks(), **{"model": manifest.model, "layers": (0, 1), **flags})

    return make


@pytest.fixture
def start(manifest, tmp_path):
    def run(result, total=500, manifest=manifest, **flags):
        (tmp_path / "result.json").write_text(to_json(result))
        return preflight(ServeOptions.of(dict(private="unused", verified=str(tmp_path), **flags)), manifest, total)

    return run


def test_a_result_that_holds_lets_it_start(start, verification):
    checked = start(verification())

    assert "(boundary attack): over 600 tokens, which recovered 40%." in " ".join(checked.notes)
    assert checked.notes[-2:] == ["Sum of all keys' quotas: 500 tokens.", verification().assessment.reason]
    assert checked.warning is None
    for generous in (None, 601):
        assert "hold for 600 query tokens only" in start(verification(), generous).warning


def test_a_check_counts_by_the_runs_that_it_holds(start, verification):
    def check(run):
        shared = {name: getattr(run, name) for name in ("command", "versions", "not_tried", "model", "private_layers")}
        settings = CheckOptions.of({"model": "m", "deployment": "split", "private": "0-1"}).settings()
        stated = {"verdict": "holds", "assessment": verification().assessment}
        return CheckResult(**shared, **stated, settings=settings, deployment="split", verification=run)

    assert start(check(verification())) == start(verification())
    with pytest.raises(InputError, match="leaks"):
        start(check(verification(attacks(leaking=["boundary"]))))


def test_the_quota_warning_reaches_python_callers(halves, verification, tmp_path):
    (tmp_path / "result.json").write_text(to_json(verification()))

    with (
        pytest.warns(UserWarning, match="600 query tokens only"),
        deployed.served(halves(), verified=str(tmp_path), accept_leak=False),
    ):
        pass


def test_a_leak_needs_to_be_accepted(start, verification):
    leaking = verification(attacks(leaking=["boundary"]))

    with pytest.raises(InputError, match=r"leaks.*450 tokens for 90% recovery.*quotas: 500 tokens.*--accept-leak"):
        start(leaking)
    assert start(leaking, accept_leak=True).notes[-2:] == [
        leaking.assessment.reason,
        "It is served because of --accept-leak.",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tried": attacks(["boundary"])}, "not tried against"),
        ({"tried": attacks(WITHOUT_BASE)}, "not tried against boundary-relative"),
        ({"tried": attacks(revision=0)}, "earlier, weaker version"),
        ({"epsilon": 1}, "at ε = 1"),
        ({"layers": (0, 1, 2)}, "is for layers 0-2 private, not layers 0-1"),
        ({"model": made_up.MODEL}, "is for other weights"),
        ({"deployment": "hosted", "tried": attacks(["skip", "finetune"])}, "is for a hosted deployment"),
    ],
)
def test_no_other_result_does_whatever_verdict_it_states(flags, message, start, verification):
    with pytest.raises(InputError, match=message):
        start(replace(verification(**flags), verdict="holds"))


def test_a_base_that_split_saw_must_have_been_attacked_with(start, verification, manifest):
    without_base = verification(attacks(WITHOUT_BASE), base="none")

    assert start(without_base).warning is None
    with pytest.raises(InputError, match="not tried against boundary-distil, boundary-relative"):
        start(without_base, manifest=replace(manifest, base_status="named"))


def test_a_hardened_split_is_not_served_on_its_equality_alone(start, verification, manifest):
    hardened = replace(manifest, base_status="named", base_equality=made_up.equality((0, 1)))
    hosted = verification(attacks(["skip"]), deployment="hosted")

    with pytest.raises(InputError, match="not tried against boundary"):
        start(hosted, manifest=hardened)
    assert "Add --mark" in start(hosted, manifest=hardened, accept_leak=True).notes[-1]


def test_the_command_refuses_a_released_result(command, tmp_path):
    stored = json.loads((made_up.STORED / "format-1" / "verify" / "result.json").read_text())
    stored |= {"verdict": "holds", "private_layers": made_up.SPLIT.private_layers}
    stored["model"]["fingerprint"] = made_up.SPLIT.model.fingerprint
    stored["copiers"] = [each | {"verdict": "holds"} for each in stored["copiers"]]
    (tmp_path / "result.json").write_text(json.dumps(stored))

    done = command(f"serve {made_up.STORED / 'format-1' / 'split' / 'private'} --verified . --port 0")

    assert done.code == 2
    assert "is inconclusive" in done.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("private", "--accept-leak"),
        ("private --verified {halves}", "holds a split result"),
        ("public --accept-leak", "is a public bundle"),
        ("private --accept-leak --adapter a=b", "--adapter does nothing without --whole"),
        ("private --whole --accept-leak", "--accept-leak does nothing with --whole"),
        ("private --whole --keys absent.toml", "no file of keys"),
        ("private --whole --adapter folder", "NAME=FOLDER"),
        ("private --accept-leak --mark", "--mark gives each key its own mark"),
        ("private --whole --mark", "--mark gives each key its own mark"),
        ("private --accept-leak --public elsewhere", "--public does nothing without --whole"),
        ("private --show-usage", "there are no keys"),
        ("private --whole --chat-template absent.jinja", "no chat template"),
        ("private --whole --max-batch 0", "--max-batch is 0"),
        ("private --whole --tls-cert absent.pem", "certificate"),
    ],
)
def test_flags_that_cannot_work_are_refused(words, message, command, halves):
    done = command(f"serve {halves()}/{words.format(halves=halves())} --port 0")

    assert done.code == 2
    assert message in done.err


def test_keys_are_needed_off_loopback(halves, monkeypatch):
    monkeypatch.setattr("holdback.guarding.listening.is_loopback", lambda _: False)

    with pytest.raises(InputError, match="Add --keys"):
        holdback.serve(halves() / "private", whole=True, port=0)
