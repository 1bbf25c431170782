"""Imports go down the table in docs/architecture.md only."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import holdback

ROOT = Path(holdback.__file__).parent
TABLE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text().split("## ")[0]
ROWS = [re.findall(r"`(\w+)(?:\.py|/)`", line.split("|")[1]) for line in TABLE.splitlines() if line.startswith("| `")]
ORDER = ["__main__", "__init__", *(part for row in ROWS for part in row), "version"]


def modules():
    for path in ROOT.rglob("*.py"):
        yield ".".join(path.relative_to(ROOT).with_suffix("").parts), ast.parse(path.read_text())


def imports():
    for module, tree in modules():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def place(module):
    return ORDER.index(module.removeprefix("holdback.").split(".")[0])


def imported_by(*arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_imports_go_one_way():
    own = [(module, name) for module, name in imports() if name.startswith("holdback.")]
    assert len(own) > 100
    assert len(ROWS) <= 12
    assert [(module, name) for module, name in own if place(name) < place(module) and module != "papers.ex_priv"] == []


def test_a_class_name_has_one_meaning():
    names = Counter(node.name for _, tree in modules() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_help_imports_nothing_heavy():
    imported = imported_by("-m", "holdback", "--help")
    assert "holdback.cli" in imported
    assert imported.isdisjoint({"torch", "transformers", "numpy", "matplotlib", "fastapi", "datasets"})


def test_the_guard_imports_neither_torch_nor_numpy():
    imported = imported_by("-c", "import holdback.guarding.app, holdback.guarding.listening")
    assert "holdback.guarding.middleware" in imported
    assert imported.isdisjoint({"torch", "numpy"})
