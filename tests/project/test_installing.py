"""The package runs outside its checkout, from a wheel and from a git URL. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."]):
        run("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


def install(package, root):
    source, target = root / "source", root / "installed"
    shutil.copytree(CHECKOUT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", target]
    run(sys.executable, "-m", "pip", "install", *flags, package(source))
    shutil.rmtree(source)
    return target


def files_in(target):
    """Without pip's own records."""
    paths = (path for name in ("bin", "holdback") for path in (target / name).rglob("*") if path.is_file())
    return {path.relative_to(target): path.read_bytes() for path in paths}


def test_both_install_the_same_files_which_plan_with_their_own_sample_and_page(tiny_folder, tmp_path):
    target = install(as_wheel, tmp_path / "wheel")
    assert files_in(install(as_git_url, tmp_path / "git")) == files_in(target)

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(target), "PYTHONIOENCODING": "ascii"}}
    assert run(sys.executable, "-c", "import holdback; print(holdback.__file__)", **outside).startswith(str(target))
    flags = ["--samples", 2, "--max-tokens", 16, "--fit-tokens", 64, "--out", "run"]
    assert "model-written" in run(target / "bin" / "holdback", "plan", tiny_folder(), *flags, **outside)
    assert "<svg" in (tmp_path / "run" / "report.html").read_text()
