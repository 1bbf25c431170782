"""Peak memory and time to read awkward data, against the release, and to open an adapter, against its merged model."""

import gzip
import json
import os
import sys
import tempfile
from pathlib import Path


def read(path):
    from holdback.data import load_corpus

    def by_character(text, **_):
        return {"input_ids": [*map(ord, text)]}

    return load_corpus([path], by_character, rows=500, max_tokens=256, seed=0).digest


def fingerprint(folder):
    from holdback.core.option_groups import LoadOptions
    from holdback.model.opening import open_model

    return open_model(folder, LoadOptions(device="cpu", stream=True)).summary.fingerprint


def compare(ours, baseline):
    return {
        "gib": [round(ours[1], 3), round(baseline[1], 3)],
        "seconds": [round(ours[0], 1), round(baseline[0], 1)],
        "same_result": ours[2] == baseline[2],
    }


def against_release(path, lines):
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.writelines(lines)
    ours, kept = run_measured("benchmarks.inputs_memory", "--read", path), os.environ.get("PYTHONPATH", "")
    os.environ["PYTHONPATH"] = f"{release_source()}{os.pathsep}{kept}"
    try:
        return compare(ours, run_measured("benchmarks.inputs_memory", "--read", path))
    finally:
        os.environ["PYTHONPATH"] = kept


def against_merged(folder):
    from tests.support import tiny

    tuned = tiny.save_lora(SMOLLM2, folder / "adapter", r=16, target_modules="all-linear")
    tiny.save(tuned.merge_and_unload(), folder / "merged")
    return compare(
        *(run_measured("benchmarks.inputs_memory", "--open", folder / name) for name in ("adapter", "merged"))
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        long_rows = (json.dumps({"text": f"{number} " + "word " * 380_000}) + "\n" for number in range(600))
        long_cell = ['question,choices,answer\nOne?,"[1,2]",0\nAll?,"[None' + ",1" * 990_000 + ']",0\n']
        short_rows = ["prompt,completion\n", *(f"What is {n} + 1?,It is {n + 1}\n" for n in range(100_000))]
        step("inputs-long-rows", lambda: against_release(folder / "a.jsonl.gz", long_rows))
        step("inputs-long-cell", lambda: against_release(folder / "a.csv.gz", long_cell))
        step("inputs-short-rows", lambda: against_release(folder / "b.csv.gz", short_rows))
        step("inputs-adapter", lambda: against_merged(folder))


if __name__ == "__main__":
    if sys.argv[1:2] in (["--read"], ["--open"]):
        print(json.dumps((read if sys.argv[1] == "--read" else fingerprint)(sys.argv[2])))
    else:
        # Not above, since the measured process may have the release's holdback, which this does not fit.
        from benchmarks.common import SMOLLM2, parser, release_source, run_measured, step

        parser(__doc__, data=False).parse_args()
        main()
