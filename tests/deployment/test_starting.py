"""When `serve` starts, and what it tells the owner."""

from dataclasses import replace

import pytest

import holdback
from holdback import InputError
from holdback.deployment.bundles.manifest import read_manifest
from holdback.deployment.serve.clearance import clear_to_serve
from holdback.results.codec import to_json
from holdback.settings.serve import ServeSettings
from holdback.web.keys import ANYONE, Customer

CUSTOMERS = [Customer("acme", 300, None), Customer("bolt", 200, None)]


@pytest.fixture(scope="module")
def verified(tiny_folder):
    """A real run. Its victim is random, so its verdict means nothing, and each test sets its own."""
    flags = {"budget": 600, "learning_rate": 0.01, "scoring_rows": 4, "max_tokens": 24, "device": "cpu"}
    return holdback.verify(tiny_folder(), private="0-1", copiers="boundary", **flags)


@pytest.fixture
def holding(verified):
    copier = replace(verified.copiers[0], verdict="holds", recovery=0.12, tokens_to_copy=None, query_tokens=600)
    return replace(verified, verdict="holds", copiers=(copier,))


@pytest.fixture
def clear(halves, tmp_path):
    def run(result, customers=CUSTOMERS, **flags):
        (tmp_path / "result.json").write_text(to_json(result))
        settings = ServeSettings(private="unused", verified=str(tmp_path), **flags)
        return clear_to_serve(settings, read_manifest(halves() / "private" / "holdback.json"), customers)

    return run


def test_a_result_that_holds_lets_it_start(clear, holding):
    assert clear(holding) == [
        "Cost to copy the private layers (boundary copier): over 600 tokens, which recovered 12%.",
        "Sum of all keys' quotas: 500 tokens.",
        "The split holds at ε = 0.2 against these copiers alone: boundary.",
    ]
    for generous in ([ANYONE], [*CUSTOMERS, Customer("third", 101, None)]):
        assert "hold for 600 tokens only" in clear(holding, generous)[-1]


def test_a_leak_needs_to_be_accepted(clear, holding):
    leaking = replace(
        holding, verdict="leaks", copiers=(replace(holding.copiers[0], verdict="leaks", tokens_to_copy=450),)
    )

    with pytest.raises(InputError, match=r"leaks.*450 tokens for 90% recovery.*quotas: 500 tokens.*--accept-leak"):
        clear(leaking)
    assert "450 tokens for 90% recovery" in clear(leaking, accept_leak=True)[0]


def _with_copier(**changes):
    return lambda result: replace(result, copiers=(replace(result.copiers[0], **changes),))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda result: replace(result, verdict="inconclusive"), "is inconclusive"),
        (_with_copier(verdict="leaks"), "This split leaks"),
        (lambda result: replace(result, private_layers=(0, 1, 2)), "is for layers 0-2 private, not layers 0-1"),
        (lambda result: replace(result, model=replace(result.model, fingerprint="0")), "is for other weights"),
        (lambda result: replace(result, settings=replace(result.settings, deployment="hosted", copiers=())), "hosted"),
        (_with_copier(name="boundary-relative"), "did not run the boundary copier"),
        (_with_copier(recovery=None), "did not run the boundary copier"),
    ],
)
def test_no_other_result_does(change, message, clear, holding):
    with pytest.raises(InputError, match=message):
        clear(change(holding))


def test_the_command_reads_a_real_result(command, halves, verified, tmp_path):
    (tmp_path / "result.json").write_text(to_json(replace(verified, verdict="inconclusive")))

    done = command(f"serve {halves() / 'private'} --verified . --port 0")

    assert done.code == 2
    assert "Cost to copy the private layers (boundary copier)" in done.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("private", "--accept-leak"),
        ("private --verified {halves}", "is a split result"),
        ("public --accept-leak", "is a public bundle"),
        ("private --accept-leak --adapter a=b", "--adapter does nothing without --whole"),
        ("private --whole --accept-leak", "--accept-leak does nothing with --whole"),
        ("private --whole --keys absent.toml", "no file of keys"),
        ("private --whole --adapter folder", "NAME=FOLDER"),
        ("private --whole --max-batch 0", "--max-batch is 0"),
        ("private --whole --tls-cert absent.pem", "certificate"),
    ],
)
def test_flags_that_cannot_work_are_refused(words, message, command, halves):
    done = command(f"serve {halves()}/{words.format(halves=halves())} --port 0")

    assert done.code == 2
    assert message in done.err


def test_keys_are_needed_off_loopback(halves, monkeypatch):
    monkeypatch.setattr("holdback.web.listening.is_loopback", lambda _: False)

    with pytest.raises(InputError, match="Add --keys"):
        holdback.serve(halves() / "private", whole=True, port=0)
