"""Writes `src/holdback/__init__.pyi`, from which editors and type checkers learn the derived functions' keywords.

Run it after changing an option. A test fails while the stub is out of date.
"""

import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import holdback
from holdback.commands import COMMANDS

STUB = Path(holdback.__file__).with_suffix(".pyi")
HEADER = """\
# Written by scripts/write_stub.py from the commands' options. Do not edit.

from collections.abc import Sequence

from holdback.core.options import Layers, PathLike
"""
SPELLINGS = {
    "str | int | collections.abc.Iterable[int]": "Layers",
    "str | os.PathLike[str]": "PathLike",
    "collections.abc.": "",
}


def stub_text() -> str:
    parts = [HEADER]
    for name in holdback.__all__:
        if name not in COMMANDS:
            module = "holdback.version" if name == "__version__" else getattr(holdback, name).__module__
            parts.append(f"from {module} import {name}")
    parts.append(f"\n__all__ = {holdback.__all__!r}\n")
    for name in COMMANDS:
        function = getattr(holdback, name)
        signature = str(inspect.signature(function))
        for long, short in SPELLINGS.items():
            signature = signature.replace(long, short)
        signature = re.sub(r"holdback\.[\w.]+\.", "", signature)
        docstring = textwrap.indent(f'"""{function.__doc__}\n"""', "    ")
        parts.append(f"def {name}{signature}:\n{docstring}\n")
    sorted_imports = ruff("check", "--select", "I", "--fix-only", text="\n".join(parts))
    return ruff("format", text=sorted_imports)


def ruff(*arguments: str, text: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--stdin-filename", str(STUB)]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    STUB.write_text(stub_text())
