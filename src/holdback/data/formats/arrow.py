"""Rows through the `data` extra: hub data sets, save_to_disk folders and Parquet."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from holdback.core.errors import InputError, first_line, missing_extra
from holdback.data.reading import Reading, Row

MAX_HUB_ROWS = 100_000
# Few, since each may be as long as the limit.
_BATCH_ROWS = 16


def require_datasets(needed_for: str = "Reading a hub data set") -> None:
    if find_spec("datasets") is None:
        raise missing_extra("data", needed_for)


def _datasets(needed_for: str) -> Any:
    require_datasets(needed_for)
    import datasets

    # Earlier versions can run a data set's loading script.
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise missing_extra("data", f"{needed_for} with datasets 4 or later")
    return datasets


def read_hub(source: str, reading: Reading) -> Iterator[Row]:
    datasets = _datasets("Reading a hub data set")
    name, _, config = source.partition(":")
    failure = "no such file, and it could not be read as a hub data set"
    try:
        splits = datasets.load_dataset(name, config or None, streaming=True)
        split = reading.choose_split(list(splits))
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


def is_saved_to_disk(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def read_saved_to_disk(folder: Path, reading: Reading) -> Iterator[Row]:
    datasets = _datasets("Reading a save_to_disk folder")
    try:
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
        if isinstance(saved, dict):
            saved = saved[reading.choose_split(list(saved))]
        # The table itself, so that no image or sound is decoded.
        yield from _rows(saved.data.to_batches(max_chunksize=_BATCH_ROWS))
    except InputError:
        raise
    except Exception as error:  # As for a hub data set.
        raise InputError(
            f"this save_to_disk folder cannot be read ({first_line(error)})", "Copy or save it again, whole."
        ) from error


def read_parquet(path: Path, reading: Reading) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("data", "Reading Parquet") from None
    try:
        # Without a buffer size a whole row group is read at once, and many files have only one.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from _rows(file.iter_batches(batch_size=_BATCH_ROWS, use_threads=False))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(
            f"this is not a readable Parquet file ({first_line(error)})",
            "Copy or export it again, or pass --format if it is something else.",
        ) from None


def _rows(batches: Iterable[Any]) -> Iterator[Row]:
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
        yield Row(f"row {number}", row)
