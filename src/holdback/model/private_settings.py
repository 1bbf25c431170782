"""Credentials and the owner's own places in a model's JSON settings, which no copy of the model may carry.

transformers saves the arguments that a tokenizer or config was loaded with, and trainers add their own.
"""

import re
from collections.abc import Container, Mapping
from typing import Any

_CREDENTIAL_KEY = re.compile(
    r"(^token|(hf|hub|auth|access|api|session|bearer)_?token|(api|access|secret|private)_?keys?(_id)?"
    r"|secrets?|passw(or)?d|passphrase|credentials?|authorization|cookies?)$",
    re.IGNORECASE,
)
_CREDENTIAL = re.compile(r"\b(hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza|eyJ)[\w-]{16,}|PRIVATE KEY-")
_ONE_WORD = re.compile(r"[\w.+/=:-]{12,}")
_LONG_WORD = re.compile(r"[A-Za-z0-9]{20,}")
_DIGEST_KEY = re.compile(r"(revision|commit|hash|sha\d*)$")
_TEXT_KEY = re.compile(r"(_tokens?|tokens_decoder|template|stop_strings|prompt|regex|pattern|pat_str)$")
"""What these hold may look like a path, and the model needs it."""
_PLACE_KEY = re.compile(r"_(dir|folder|files?)$")
_WEB_ADDRESS = re.compile(r"https?://\S*")
_PRIVATE_ADDRESS = re.compile(r"\b(?!https?:)[a-z][a-z0-9+]*://|https?://[^/\s]*@|https?://\S*\?\S*=")
"""A bucket, a database, or a web address with a password or a signature."""
_PATH_START = re.compile(r"""(^|[\s=,"'])((~|\.\.?|\$\{?\w+\}?)?/[\w.]|[A-Za-z]:[\\/]|\\\\\w)""")
_RELATIVE_PATH = re.compile(r"[\w.-]+(/[\w.-]+){2,}/?|\S+/\S+\.(jsonl?|csv|tsv|parquet|arrow|txt)")
"""With one slash and no such ending, it may be a hub name that the model needs."""
_FLAG = re.compile(r"(^|\s)--[a-z][\w-]*($|[\s=])")


def without_private_settings(value: Any, vocabulary: Container[str]) -> Any:
    """`vocabulary` tells a special token from an access token."""
    if isinstance(value, list):
        return [without_private_settings(item, vocabulary) for item in value if not _is_private("", item, vocabulary)]
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for key, item in value.items():
        if not _is_private(key, item, vocabulary) and not _is_private("", key, vocabulary):
            kept[key] = item if _TEXT_KEY.search(key) else without_private_settings(item, vocabulary)
    return kept


def _is_private(key: str, value: object, vocabulary: Container[str]) -> bool:
    if not value or value is True:
        return False
    if _CREDENTIAL_KEY.search(key):
        return True
    if isinstance(value, list) and not _TEXT_KEY.search(key):
        return any(isinstance(word, str) and _FLAG.search(word) for word in value)
    if not isinstance(value, str):
        return False
    if key.lower().endswith(("_token", "_key")) and value not in vocabulary and _ONE_WORD.fullmatch(value):
        return True
    if _TEXT_KEY.search(key) or _DIGEST_KEY.search(key):
        return False
    return _is_credential(value) or _is_place(key, value)


def _is_credential(text: str) -> bool:
    """A command line counts as one, since any of its words may be."""
    if _CREDENTIAL.search(text) or _FLAG.search(text):
        return True
    # The name of a class has one or two numbers in it, and a random word has many.
    return any(len(re.findall(r"\d+", word)) > 2 for word in _LONG_WORD.findall(text))


def _is_place(key: str, text: str) -> bool:
    if key.endswith("name_or_path") or _PRIVATE_ADDRESS.search(text):
        return True
    text = _WEB_ADDRESS.sub("", text)
    if _PLACE_KEY.search(key) and "/" in text:
        return True
    return bool(_PATH_START.search(text) or _RELATIVE_PATH.fullmatch(text))
