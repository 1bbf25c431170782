"""The processor time of `check` to the first leak, and of six attacks, beside the first release's `verify`."""

import os
import resource
import subprocess
import sys
import tempfile
from unittest import mock

from benchmarks.common import PYTHIA_14M, parser, release_source, run_measured, step, timed
from benchmarks.finetunes import finetune

SIX = "boundary,boundary-relative,relative,frozen,finetune,skip"


def verify(*words, command="verify", released=False):
    with tempfile.TemporaryDirectory() as out, mock.patch.dict(os.environ, release_path() if released else {}):
        seconds, peak, result = run_measured("holdback", command, *words, "--out", out, "--json", "--quiet")
    result = result.get("verification", result)
    attacks = {attack["name"]: attack["curve"][-1]["divergence"] for attack in result["attacks"]}
    spent = result["method"]["query_tokens"]
    return {"seconds": seconds, "peak_gib": peak, "verdict": result["verdict"], "query_tokens": spent, "kl": attacks}


def release_path():
    return {"PYTHONPATH": str(release_source())}


def released_default(patience):
    """It is stopped after `patience` processor seconds, which then bound its time from below."""
    with tempfile.TemporaryDirectory() as out:
        seconds, done = timed(
            lambda: subprocess.run(
                [sys.executable, "-m", "holdback", "verify", PYTHIA_14M, "--private", "0", "--out", out],
                env=os.environ | release_path(),
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (patience, patience)),
                capture_output=True,
                text=True,
            )
        )
    return {"seconds": seconds, "finished": done.returncode >= 0, "last_step": done.stderr.splitlines()[-1]}


def first_leak(patience):
    now = step("check-first-leak", lambda: verify(PYTHIA_14M, "--private", 0, "--deployment", "split", command="check"))
    before = step("verify-released-default", lambda: released_default(round(patience * now["seconds"])))
    print(f"{'' if before['finished'] else 'At least '}{before['seconds'] / now['seconds']:.1f} times sooner")


def six_attacks(data, budget):
    folder = finetune("pythia-14m-full", data)
    words = [folder / "model", "--base", PYTHIA_14M, "--private", 0, "--data", data, "--attacks", SIX]
    words += ["--budget", budget, "--scoring-rows", max(12, 48 * budget // 100_000)]
    now = step(f"verify-six-{budget}", lambda: verify(*words))
    before = step(f"verify-six-released-{budget}", lambda: verify(*words, released=True))
    print(f"{before['seconds'] / now['seconds']:.2f} times faster")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--budget", type=int, default=100_000, help="of the six attacks, which need --data")
    options.add_argument("--patience", type=float, default=100, help="stop the release at this many times the new time")
    options.add_argument("--only", choices=("first-leak", "six"))
    arguments = options.parse_args()
    if arguments.only != "six":
        first_leak(arguments.patience)
    if arguments.only != "first-leak" and arguments.data:
        six_attacks(arguments.data[0], arguments.budget)
