"""The README's `plan` beside the release's, each in a process of its own, from start to finish."""

import os
import shutil
from unittest import mock

from benchmarks.common import SMOLLM2, WORK, parser, release_source, run_measured, step


def plan(model, data, name):
    shutil.rmtree(out := WORK / f"plan-speed-{name}", ignore_errors=True)
    flags = [word for source in data for word in ("--data", source)]
    seconds, peak, result = run_measured("holdback", "plan", model, "--json", "--out", out, *flags)
    return {
        "seconds": seconds,
        "peak_gib": peak,
        **{key: result[key] for key in ("private_layers", "decision", "rows_read", "tokens_read")},
        "score": result["scores"][0]["mean"],
        "recoveries": {each["name"]: each["recovery"] for each in result["attacks"]},
    }


def compare(model, data):
    now = plan(model, data, "now")
    with mock.patch.dict(os.environ, PYTHONPATH=str(release_source())):
        release = plan(model, data, "release")
    return {"release": release, "now": now, "speed_up": release["seconds"] / now["seconds"]}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("models", nargs="*", default=[SMOLLM2])
    arguments = options.parse_args()
    for name in arguments.models:
        step(f"plan-speed-{name}", lambda name=name: compare(name, arguments.data))
