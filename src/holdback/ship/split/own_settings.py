"""The owner's own words and settings beside the weights, which stay out of a public bundle.

A chat template may hold a system prompt, and generation settings are tuned like weights. What a public base has too
may be published. With no public base, nothing of the kind is.
"""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from holdback.defences.hardened import own_tokenizer
from holdback.model.opening import Model
from holdback.model.source import Source
from holdback.model.tokenizer_files import (
    PROCESSOR_TEMPLATE_FILE,
    SETTINGS_FILE,
    TEMPLATE_FILE,
    TEMPLATES_FOLDER,
    set_templates,
    write_settings,
)
from holdback.ship.split.result import OwnSetting

_CONFIG_FILE = "config.json"
_GENERATION_FILE = "generation_config.json"
_TEXT_FILES = (SETTINGS_FILE, "special_tokens_map.json", "processor_config.json", "preprocessor_config.json")
_NEEDED_TO_GENERATE = ("_token_id", "_version", "_from_model_config", "use_cache", "output_attentions", "hidden_states")
"""The ends of the names of settings without which generation would not stop, or that say nothing."""
_NEEDED_TO_TOKENISE = ("_token", "_tokens", "tokens_decoder", "regex", "pattern")
_NOTE_IN_CONFIG = re.compile(r"(?!transformers_).*_version|unsloth_.*|transformers\.js_config|task_specific_params")
"""Keys that tools and owners leave in a config."""


def own_settings(folder: Path, model: Model, base: Model | None) -> tuple[OwnSetting, ...]:
    """The kinds of setting in a bundle's files that the base does not have."""
    found: list[OwnSetting] = []
    if _templates_in(folder) - _templates_of(base):
        found.append("chat-template")
    if _own_generation_settings(folder, base):
        found.append("generation-settings")
    if any(_own_texts(folder, name, base) for name in _TEXT_FILES):
        found.append("tokenizer-settings")
    if _config_to_publish(folder, model, base) != _read(folder, _CONFIG_FILE):
        found.append("config-settings")
    return tuple(found)


def withhold_own_settings(folder: Path, model: Model, base: Model | None) -> None:
    """Puts the base's in their place. A file with none of the owner's keeps its bytes."""
    if _templates_in(folder) - _templates_of(base):
        set_templates(folder, _chat_template_of(base))
    if _own_generation_settings(folder, base):
        needed = {key: value for key, value in _read(folder, _GENERATION_FILE).items() if _is_needed(key)}
        write_settings(folder / _GENERATION_FILE, {**_settings_of(base, _GENERATION_FILE), **needed})
    for name in _TEXT_FILES:
        if own := _own_texts(folder, name, base):
            theirs = {key: value for key, value in _settings_of(base, name).items() if key in own}
            others = {key: value for key, value in _read(folder, name).items() if key not in own}
            write_settings(folder / name, {**others, **theirs})
    if (config := _config_to_publish(folder, model, base)) != _read(folder, _CONFIG_FILE):
        write_settings(folder / _CONFIG_FILE, config)


def _config_to_publish(folder: Path, model: Model, base: Model | None) -> dict[str, Any]:
    """transformers 4 kept generation settings in config.json, and anyone may add a key to it."""
    read = set(inspect.signature(type(model.architecture.config)).parameters)
    for path in folder.glob("*.py"):
        read.update(re.findall(r"\w+", path.read_text(encoding="utf-8", errors="replace")))
    return _without_own_keys(_read(folder, _CONFIG_FILE), _settings_of(base, _CONFIG_FILE), read)


def _without_own_keys(config: Mapping[str, Any], theirs: Mapping[str, Any], read: set[str]) -> dict[str, Any]:
    """`read` are the keys that the architecture declares.

    Layers may read others too, so only those go that no layer would: generation settings, notes and sentences.
    """
    generation = {key for key in transformers.GenerationConfig().to_dict() if not _is_needed(key)}
    kept = {}
    for key, value in config.items():
        if key.endswith("text_config") and isinstance(value, Mapping):
            kept[key] = _without_own_keys(value, theirs.get(key) or {}, read)
            continue
        is_spare = key in generation or _NOTE_IN_CONFIG.fullmatch(key) or any(map(_is_prose, _strings_in(value)))
        if key in read or value is None or not is_spare:
            kept[key] = value
        elif key in theirs:
            kept[key] = theirs[key]
    return kept


def _templates_in(folder: Path) -> set[str]:
    """From each of the four places where a program may look for one."""
    files = [folder / TEMPLATE_FILE, *(folder / TEMPLATES_FOLDER).glob("*.jinja")]
    texts = [path.read_text(encoding="utf-8-sig", errors="replace") for path in files if path.is_file()]
    for name in (SETTINGS_FILE, PROCESSOR_TEMPLATE_FILE):
        stored = _read(folder, name).get("chat_template")
        if isinstance(stored, list):
            stored = [each.get("template") if isinstance(each, dict) else each for each in stored]
        texts += _strings_in(stored)
    return _comparable(texts)


def _templates_of(base: Model | None) -> set[str]:
    if base is None:
        return set()
    in_files = _templates_in(base.source.folder) | _templates_in(base.weights_source.folder)
    return in_files | _comparable(_strings_in(_chat_template_of(base)))


def _chat_template_of(base: Model | None) -> Any:
    tokenizer = None if base is None else own_tokenizer(base)
    return None if tokenizer is None else tokenizer.chat_template


def _comparable(templates: list[str]) -> set[str]:
    return {text.replace("\r\n", "\n") for text in templates if text}


def _own_generation_settings(folder: Path, base: Model | None) -> list[str]:
    theirs = _settings_of(base, _GENERATION_FILE)
    return [
        key
        for key, value in _read(folder, _GENERATION_FILE).items()
        if not _is_needed(key) and theirs.get(key) != value
    ]


def _is_needed(generation_setting: str) -> bool:
    return generation_setting.endswith(_NEEDED_TO_GENERATE)


def _own_texts(folder: Path, name: str, base: Model | None) -> list[str]:
    """The keys that hold words, such as a default system prompt. The other settings decide how text is tokenised."""
    theirs = _settings_of(base, name)
    return [
        key
        for key, value in _read(folder, name).items()
        if not key.endswith(_NEEDED_TO_TOKENISE)
        and (name, key) != (SETTINGS_FILE, "chat_template")
        and value != theirs.get(key)
        and any(map(_is_prose, _strings_in(value)))
    ]


def _is_prose(text: str) -> bool:
    """Some languages are written without spaces."""
    return len(text.split()) > 1 or any(letter.isalpha() and not letter.isascii() for letter in text)


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _strings_in(item)]
    return [value] if isinstance(value, str) else []


def _settings_of(base: Model | None, name: str) -> dict[str, Any]:
    if base is None:
        return {}
    return _read(base.source.folder, name) or _read(base.weights_source.folder, name)


def _read(folder: Path, name: str) -> dict[str, Any]:
    return Source(str(folder), folder).read_json(name) if (folder / name).is_file() else {}
