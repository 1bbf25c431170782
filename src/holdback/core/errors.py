"""The errors that holdback raises on purpose. Each is one line: the cause, then the fix."""


class HoldbackError(Exception):
    """Base of every deliberate error."""

    exit_code = 3

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = " ".join(cause.split()).rstrip(".")
        self.fix = " ".join(fix.split())

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


class InputError(HoldbackError):
    """A model, file or setting cannot be used as given."""

    exit_code = 2


class RunError(HoldbackError):
    """The input was accepted, but the run could not finish."""


class LeakError(HoldbackError):
    """What was asked for would give the model away, or is not known not to. Nothing was written."""

    exit_code = 1


def missing_extra(extra: str, needed_for: str) -> InputError:
    return InputError(
        f"{needed_for} needs the '{extra}' extra",
        f"Install it from the holdback checkout with: pip install '.[{extra}]'",
    )


def own_base(model: str, base: str) -> InputError:
    return InputError(
        f"--base {base} is the same model as {model}, and a model cannot be its own base",
        "Give --base the public model that it was tuned from, or leave --base out.",
    )


def first_line(error: BaseException, limit: int = 200) -> str:
    """Another library's error, short enough to quote inside one of ours. It is cut between words."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    line = lines[0]
    if len(line) > limit:
        line = line[: limit + 1].rpartition(" ")[0] or line[:limit]
    return line.rstrip(".: ")
