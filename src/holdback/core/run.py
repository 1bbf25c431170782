"""One run of a command: where it writes, what it shows, who takes part, and the work that it can resume from."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from holdback.core.cache import ALONE, Cache, Processes, digest
from holdback.core.codec import to_json
from holdback.core.errors import InputError
from holdback.core.files import cannot_write, ignore_in_git, remove, write_text
from holdback.core.progress import SILENT, Progress
from holdback.core.results import RESULT_FILE, Result, read_result, read_stored, result_path

if TYPE_CHECKING:
    import torch

    from holdback.core.process_group import ProcessGroup

REPORT_FILE = "report.html"
PAGE_MARK = b'name="holdback-format-version"'
_EARLIER_FOLDER = "earlier"
_STATE_FOLDER = "holdback-state"
_LOCK_FILE = ".holdback.lock"


def is_main_process() -> bool:
    """Under torchrun only the first process claims the folder, writes the result and prints."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


class Run:
    """Without `out` no result is written, and the cache is a temporary folder that goes when the run ends."""

    def __init__(self, out: Path | None = None, progress: Progress = SILENT) -> None:
        self.out = out
        self.progress = progress if is_main_process() else SILENT
        self._processes: Processes = ALONE
        self._scratch: Path | None = None
        self._part = ""

    def folder(self, needed_for: str) -> Path:
        if self.out is None:
            raise InputError(f"{needed_for} needs a run folder", "Pass out=.")
        return self.out

    def refuse_folder(self, source: str | None, what: str) -> None:
        """The run folder may not be `source`, which is an input of the run."""
        if source is not None and self.out and Path(source).expanduser().resolve() == self.out.resolve():
            raise InputError(
                f"--out is the {what}'s own folder, whose result would be replaced", "Choose another --out."
            )

    def cache(self, name: str) -> Cache:
        """It can hold weights, so only the owner can read it. Under torchrun, ask inside `distributed`."""
        if self.out is None:
            self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="holdback-"))
            return Cache(self._scratch / self._part / name, self._scratch)
        if self._processes.is_main:
            self.make_private()
        return Cache(self.out / _STATE_FOLDER / self._part / name, self.out, self._processes)

    @contextmanager
    def part(self, *inputs: object) -> Iterator[None]:
        """A run inside this one. Its caches are apart from those of a part with other inputs."""
        outer = self._part
        self._part = digest(*inputs)
        try:
            yield
        finally:
            self._part = outer

    @contextmanager
    def distributed(self, device: "torch.device") -> Iterator["ProcessGroup"]:
        """This process alone, or all that torchrun started."""
        from holdback.core.process_group import joined

        with joined(device) as world:
            if world.size > 1:
                self.folder("torchrun")
            self._processes = world
            yield world
        self._processes = ALONE

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Fail now, not after the run, if the folder cannot be written, is in use, or holds others' files."""
        try:
            with _locked(self.out) if self.out and is_main_process() else nullcontext():
                yield
        finally:
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def make_private(self) -> None:
        """For the owner only. A folder that also holds other files keeps its mode, and the cache alone is closed."""
        if self.out is None:
            return
        try:
            (state := self.out / _STATE_FOLDER).mkdir(mode=0o700, parents=True, exist_ok=True)
            ignore_in_git(state)
            if {path.name for path in self.out.iterdir()} <= {_STATE_FOLDER, _LOCK_FILE, ".gitignore"}:
                self.out.chmod(0o700)
        except OSError as error:
            raise cannot_write(self.out / _STATE_FOLDER, error) from error

    def write_result(self, result: Result) -> None:
        """A different result that is already there is kept, under `earlier/`."""
        out = self.folder("A result")
        path = out / RESULT_FILE
        text = to_json(result)
        last = latest_result(out)
        if path.exists() and not _is_stored_in(path, result):
            set_result_aside(out)
        elif last != path and _is_stored_in(last, result):
            # It was set aside when this run began, and the run has confirmed it.
            write_text(path, text)
            remove(last)
            with suppress(OSError):
                last.parent.rmdir()
            return
        write_text(path, text)


def set_result_aside(out: Path) -> None:
    earlier = _earlier_results(out)
    target = out / _EARLIER_FOLDER / f"result-{max(earlier, default=0) + 1}.json"
    try:
        target.parent.mkdir(exist_ok=True)
        (out / RESULT_FILE).replace(target)
    except OSError as error:
        raise cannot_write(target, error) from error


def latest_result(out: Path) -> Path:
    """A run folder's result, or the last that was set aside if no run has finished there since."""
    path = result_path(out)
    earlier = _earlier_results(out)
    return earlier[max(earlier)] if earlier and not path.exists() else path


def _earlier_results(out: Path) -> dict[int, Path]:
    numbered = {path.stem.removeprefix("result-"): path for path in (out / _EARLIER_FOLDER).glob("result-*.json")}
    return {int(number): path for number, path in numbered.items() if number.isdecimal()}


def _is_stored_in(path: Path, result: Result) -> bool:
    try:
        return read_result(path, type(result)) == result
    except InputError:
        return False


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file", "Give --out a folder.")
    if (out / RESULT_FILE).exists():
        try:
            read_stored(out)
        except InputError as error:
            raise InputError(f"{error.cause}, and would be overwritten", "Choose another --out.") from error
    elif (out / REPORT_FILE).exists():
        raise InputError(f"{out / REPORT_FILE} would be overwritten", "Choose another --out.")
    lock = filelock.FileLock(out / _LOCK_FILE)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(f"Another run is using {out}", "Wait for it, or choose another --out.") from error
    except OSError as error:
        raise cannot_write(out, error) from error
    try:
        write_text(probe := out / ".holdback.probe", "Is there room to write?")
        probe.unlink()
        # A folder that has other files may be the user's own project, whose files git must go on seeing.
        if all(path.name in (_LOCK_FILE, _STATE_FOLDER) for path in out.iterdir()):
            ignore_in_git(out)
        yield
        if (state := out / _STATE_FOLDER).is_dir() and not any(p.is_file() for p in state.rglob("[!.]*")):
            shutil.rmtree(state, ignore_errors=True)
    finally:
        lock.release()
