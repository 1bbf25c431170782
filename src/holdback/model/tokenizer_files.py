"""A tokenizer's files in a copy of a model.

They are copied, since `save_pretrained` leaves out `tokenizer.model` and rewrites the rest, and other programs, such
as llama.cpp's converter, then fail or tokenise differently.
"""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from holdback.core.errors import InputError
from holdback.core.files import write_text
from holdback.model.config import read_tokenizer
from holdback.model.source import Source

SETTINGS_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATES_FOLDER = "additional_chat_templates"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token")
_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_ADDED_TOKENS_FILE = "added_tokens.json"
_NAMES = {
    SETTINGS_FILE,
    TEMPLATE_FILE,
    PROCESSOR_TEMPLATE_FILE,
    _SPECIAL_TOKENS_FILE,
    _ADDED_TOKENS_FILE,
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tiktoken.model",
}
"""Chosen by name, since a training folder holds much else."""
_OTHER_NAMES = re.compile(r"tokenizer\.model\.v\d\w*|tokenizer\.\d[\d.]*\.json|\w[\w.-]*\.tiktoken")
_DROPPED_BY_SAVING = ("tokenizer.model", "vocab.json", "merges.txt", _ADDED_TOKENS_FILE)


def write_tokenizer(tokenizer: Any, folder: Path, *, beneath: Source, trust_remote_code: bool) -> None:
    """Copy the files that `tokenizer` was loaded from, and rewrite only those that no longer describe it.

    `folder` holds the copy's config.json already. `beneath` is the model whose weights the copy started from.
    """
    home = Path(tokenizer.name_or_path)
    for name in _files_of(tokenizer):
        _copy(home / name, folder / name)
    copied = read_tokenizer(Source(str(home), folder), trust_remote_code=trust_remote_code)
    if type(copied).__name__ != type(tokenizer).__name__ and not _read(folder / SETTINGS_FILE).get("tokenizer_class"):
        # The class was chosen by the config of another model.
        _update(folder / SETTINGS_FILE, {"tokenizer_class": type(tokenizer).__name__})
    for name in SPECIAL_TOKENS:
        if getattr(copied, name) != getattr(tokenizer, name):
            _set_special_token(folder, name, getattr(tokenizer, name))
    if copied.chat_template != tokenizer.chat_template:
        set_templates(folder, tokenizer.chat_template)
    if not home.samefile(beneath.folder):
        _restore_dropped_files(tokenizer, folder, beneath, trust_remote_code)


def _files_of(tokenizer: Any) -> list[str]:
    home = Path(tokenizer.name_or_path)
    known = {*_NAMES, *getattr(tokenizer, "vocab_files_names", {}).values()}
    names = [path.name for path in home.iterdir() if path.name in known or _OTHER_NAMES.fullmatch(path.name)]
    names += [f"{TEMPLATES_FOLDER}/{path.name}" for path in (home / TEMPLATES_FOLDER).glob("*.jinja")]
    return sorted(name for name in names if (home / name).is_file())


def _restore_dropped_files(tokenizer: Any, folder: Path, beneath: Source, trust_remote_code: bool) -> None:
    """A trainer saved the tokenizer again. The base's other files still describe it, if no token has moved."""
    dropped = [
        name for name in _DROPPED_BY_SAVING if (beneath.folder / name).is_file() and not (folder / name).exists()
    ]
    if not dropped or not beneath.has_tokenizer() or not (folder / "tokenizer.json").is_file():
        return
    try:
        theirs = read_tokenizer(beneath, trust_remote_code=trust_remote_code).get_vocab()
    except InputError:
        return
    own = tokenizer.get_vocab()
    added = {token: index for token, index in own.items() if token not in theirs}
    if not theirs.items() <= own.items() or not added.keys() <= tokenizer.get_added_vocab().keys():
        return
    lists_added_tokens = (folder / _ADDED_TOKENS_FILE).exists()
    for name in dropped:
        _copy(beneath.folder / name, folder / name)
    if added and not lists_added_tokens:
        _update(folder / _ADDED_TOKENS_FILE, dict(sorted(added.items())))


def _set_special_token(folder: Path, name: str, token: str | None) -> None:
    _update(folder / SETTINGS_FILE, {name: token})
    if (folder / _SPECIAL_TOKENS_FILE).is_file():
        _update(folder / _SPECIAL_TOKENS_FILE, {name: token})


def set_templates(folder: Path, templates: str | Mapping[str, str] | None) -> None:
    """Programs differ in which of a template's places they read first, so the old one is left in none."""
    (folder / TEMPLATE_FILE).unlink(missing_ok=True)
    (folder / PROCESSOR_TEMPLATE_FILE).unlink(missing_ok=True)
    shutil.rmtree(folder / TEMPLATES_FOLDER, ignore_errors=True)
    settings = _read(folder / SETTINGS_FILE)
    if "chat_template" in settings:
        del settings["chat_template"]
        write_settings(folder / SETTINGS_FILE, settings)
    named = {"default": templates} if isinstance(templates, str) else templates or {}
    for name, text in named.items():
        file = TEMPLATE_FILE if name == "default" else f"{TEMPLATES_FOLDER}/{Path(name).name}.jinja"
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(text.encode())


def take_adapter_settings(tokenizer: Any, adapter: Source) -> None:
    """An adapter with no vocabulary of its own may still bring chat templates and special tokens."""
    settings = adapter.read_json(SETTINGS_FILE) if (adapter.folder / SETTINGS_FILE).is_file() else {}
    for name in SPECIAL_TOKENS:
        token = settings.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and token in tokenizer.get_vocab():
            setattr(tokenizer, name, token)
    files = {path.stem: path for path in (adapter.folder / TEMPLATES_FOLDER).glob("*.jinja")}
    if (adapter.folder / TEMPLATE_FILE).is_file():
        files["default"] = adapter.folder / TEMPLATE_FILE
    templates = {name: path.read_bytes().decode("utf-8-sig", errors="replace") for name, path in files.items()}
    if templates:
        tokenizer.chat_template = templates["default"] if templates.keys() == {"default"} else templates
    elif isinstance(settings.get("chat_template"), str):
        tokenizer.chat_template = settings["chat_template"]


def write_settings(path: Path, settings: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(settings, indent=2) + "\n")


def _update(path: Path, changes: Mapping[str, Any]) -> None:
    write_settings(path, {**_read(path), **changes})


def _read(path: Path) -> dict[str, Any]:
    return Source(path.parent.name, path.parent).read_json(path.name) if path.is_file() else {}


def _copy(path: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(path, target)
