"""Rows streamed from a data set on the Hugging Face hub."""

from collections.abc import Iterator
from importlib.util import find_spec

from holdback.data.layouts import list_names
from holdback.data.reading import Reading, Row
from holdback.errors import InputError, first_line, missing_extra

MAX_HUB_ROWS = 100_000


def require_datasets() -> None:
    if find_spec("datasets") is None:
        raise missing_extra("data", "Reading a hub data set")


def read_hub(source: str, reading: Reading) -> Iterator[Row]:
    require_datasets()
    import datasets

    # Earlier versions can run a data set's loading script.
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise missing_extra("data", "Reading a hub data set with datasets 4 or later")
    name, _, config = source.partition(":")
    failure = "no such file, and it could not be read as a hub data set"
    try:
        splits = datasets.load_dataset(name, config or None, streaming=True)
        split = _choose_split(list(splits), reading.options.split)
        reading.note(f"the split {split!r} was read")
        failure = "the hub data set could not be streamed"
        for number, row in enumerate(splits[split], start=1):
            if number > MAX_HUB_ROWS:
                reading.note(f"only the first {MAX_HUB_ROWS:,} rows were scanned")
                return
            yield Row(f"row {number}", row)
    except InputError:
        raise
    # The errors of datasets, fsspec, pyarrow and the HTTP client share no narrower base.
    except Exception as error:
        raise InputError(
            f"{failure} ({first_line(error)})",
            "Check the path or name and the connection; write owner/name:config to choose a config.",
        ) from error


def _choose_split(names: list[str], wanted: str | None) -> str:
    split = wanted or (names[0] if len(names) == 1 else "train")
    if split not in names:
        raise InputError(f"there is no split named {split!r}", f"Give --split one of: {list_names(names)}.")
    return split
