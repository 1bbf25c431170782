"""What `harden` says that it will take, against what it then does. And runs that cannot fit on the disk."""

import re
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from torch.utils.flop_counter import FlopCounterMode

import holdback
from holdback import InputError
from holdback.core.countdown import Countdown
from holdback.core.disk import bytes_in
from holdback.decide.step_times import StepTimes
from holdback.model import devices
from holdback.ship.harden import forecast
from holdback.ship.harden import run as hardener
from holdback.trace.options import SECRET_VARIABLE
from holdback.training import trainer
from holdback.training.trainer import Trainer


@pytest.fixture
def forecasts(monkeypatch):
    made = []
    monkeypatch.setattr(hardener, "Forecast", lambda *given: made.append(forecast.Forecast(*given)) or made[-1])
    return made


@pytest.fixture
def free_disk(monkeypatch):
    """Sets the bytes that every disk seems to have left."""
    return lambda free: monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


@pytest.mark.parametrize(
    "flags",
    [
        {"private": "0-1", "learning_rate": None, "train_tokens": 1000, "scoring_rows": 4},
        {"private": "0", "data": (), "train_tokens": 200, "scoring_rows": 2, "max_tokens": 16},
        {"keep": 1, "train_tokens": 600, "scoring_rows": 4},
    ],
    ids=["searched rate", "sampled text", "searched prefix"],
)
def test_the_forecast_counts_the_arithmetic_and_the_tokens_of_the_whole_run(
    harden, forecasts, monkeypatch, tmp_path, flags
):
    # With a second for each operation and no other cost, the forecast is a count of operations.
    def operations(weights, _):
        model = weights.architecture
        forward = 2 * sum(model.layer_parameters)
        return StepTimes(forward, 2 * forward, update=0, head=2 * model.vocabulary_size * model.width, decoding=0)

    monkeypatch.setattr(StepTimes, "of", operations)
    # The counter does not see oneDNN's products.
    monkeypatch.setattr(devices, "_AVAILABLE", False)
    countdowns = []
    monkeypatch.setattr(
        hardener, "Countdown", lambda *given, **named: countdowns.append(Countdown(*given, **named)) or countdowns[0]
    )
    with FlopCounterMode(display=False) as counter:
        harden(tmp_path, progress=True, **flags)
    forecast_flops = forecasts[0].usual.seconds
    assert 1 / 1.6 < counter.get_total_flops() / forecast_flops < 1.6
    planned = Counter({kind: work.amount for kind, work in forecasts[0].usual.work.items()})
    for kind in ("training", "scoring"):
        assert 1 / 1.6 < countdowns[0].paces[kind].done / planned[kind] < 1.6, kind


def test_the_forecast_of_disk_is_near_the_peak(harden, forecasts, monkeypatch, tmp_path):
    monkeypatch.setattr(trainer, "LEAST_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(trainer, "MOST_TIME_SHARE", 1e9)
    sizes, write = [], trainer.write_tensors

    def write_and_measure(*given, **named):
        write(*given, **named)
        sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()))

    monkeypatch.setattr(trainer, "write_tensors", write_and_measure)
    harden(tmp_path, private="0-1", train_tokens=1500)
    assert max(sizes) == pytest.approx(forecasts[0].usual.disk, rel=0.2)


def test_a_run_of_terabytes_is_refused_before_it_samples(command, trained, tmp_path):
    done = command(f"harden {trained.victim} --base {trained.base} --train-tokens 100000000000 --out out")
    assert done.code == 2
    assert re.search(r"needs about [\d,]{6}\.\d GiB of disk.*lower --train-tokens", done.err)
    assert "Sampling" not in done.err
    assert bytes_in(tmp_path / "out") < 100_000


def test_a_stopped_run_needs_room_only_for_what_it_has_not_written(harden, forecasts, free_disk, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_to", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            harden(tmp_path / "stopped", private="0")
    free_disk(forecasts[0].usual.disk - 100_000)
    with pytest.raises(InputError, match="of disk"):
        harden(tmp_path / "new", private="0")
    assert harden(tmp_path / "stopped", private="0").private_layers == (0,)


@pytest.mark.parametrize("name", ["mark", "split", "join", "tune", "verify"])
def test_other_commands_refuse_what_cannot_fit_before_they_work(name, trained, free_disk, monkeypatch, tmp_path):
    monkeypatch.setenv(SECRET_VARIABLE, "a secret of some length")
    halves, out = tmp_path / "halves", tmp_path / "out"
    if name in ("join", "tune"):
        holdback.split(trained.base, private="0", no_base=True, accept_leak=True, out=halves)
    runs = {
        "mark": lambda: holdback.mark(trained.victim, customer="ann", out=out),
        "split": lambda: holdback.split(trained.base, private="0", no_base=True, accept_leak=True, out=out),
        "verify": lambda: holdback.verify(trained.victim, private="0", data=trained.data, scoring_rows=8, out=out),
        "join": lambda: holdback.join(halves / "public", halves / "private", out=out),
        "tune": lambda: holdback.tune(halves / "public", private_bundle=halves / "private", data=trained.data, out=out),
    }
    free_disk(100_000)
    with pytest.raises(InputError, match=r"needs about [\d.]+ MiB of disk .* 0.1 MiB is free"):
        runs[name]()
    assert not list(out.rglob("*.safetensors"))
