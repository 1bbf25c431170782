import pytest

import holdback


@pytest.fixture(scope="session")
def harden(trained):
    """`holdback.harden` on the tiny fine-tune, kept short."""

    def run(out, model=trained.victim, **flags):
        short = {"train_tokens": 1500, "batch_tokens": 256, "learning_rate": 0.003, "scoring_rows": 20, "epochs": 1}
        common = {"base": trained.base, "data": trained.data, "device": "cpu", "precision": "float32", "max_tokens": 64}
        return holdback.harden(model, out=out, **(short | common | flags))

    return run


@pytest.fixture(scope="session")
def hardened(harden, tmp_path_factory):
    """The run folder, and the result."""
    out = tmp_path_factory.mktemp("hardened")
    return out, harden(out, private="0-1", train_tokens=4000, learning_rate=None)
