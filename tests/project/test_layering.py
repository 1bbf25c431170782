"""Imports go down the list only, and the packages of one group do not import each other."""

import ast
import subprocess
import sys
from pathlib import Path

import holdback

GROUPS = [
    ["__main__"],
    ["cli"],
    ["__init__"],
    ["api.reproduce"],
    ["papers"],
    ["api"],
    ["evaluation.check", "hardening"],
    ["evaluation", "last_layer", "provenance", "deployment", "reporting"],
    ["proxy"],
    ["attacks"],
    ["defences"],
    ["training", "geometry", "servers", "web"],
    ["inputs"],
    ["model", "data"],
    ["policy"],
    ["run"],
    ["results"],
    ["settings"],
    ["plugins"],
    ["credentials"],
    ["stats", "errors", "version"],
]
LEVELS = {part: level for level, group in enumerate(GROUPS) for part in group}
ROOT = Path(holdback.__file__).parent


def part_of(module):
    return module if module in LEVELS else module.split(".")[0]


def imports():
    for path in ROOT.rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                yield module, node.module


def test_imports_go_one_way():
    own = {(module, name.removeprefix("holdback.")) for module, name in imports() if name.startswith("holdback.")}
    edges = {(module, part_of(module), part_of(name)) for module, name in own}
    assert len(edges) > 100
    assert [(module, to) for module, part, to in edges if part != to and LEVELS[to] <= LEVELS[part]] == []


def test_heavy_libraries_stay_where_they_belong():
    used = {(part_of(module), name.split(".")[0]) for module, name in imports()}
    assert {part for part, library in used if library == "torch"}.isdisjoint({"cli", "api", "reporting", "results"})
    assert {part for part, library in used if library == "transformers"}.isdisjoint({"geometry", "training"})


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "holdback", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "plan" in done.stdout
    assert "holdback.cli" in imported
    assert imported.isdisjoint({"torch", "transformers", "numpy", "matplotlib", "fastapi", "datasets"})
