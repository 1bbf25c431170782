import json

import pytest

from holdback.core.errors import InputError
from holdback.data import ReadOptions, check_sources, load_corpus


class CharacterTokenizer:
    """One token per character, so that a test can read an example's text back exactly."""

    chat_template = None

    def __init__(self):
        self.characters = 0

    def __call__(self, text, **_):
        self.characters += len(text)
        return {"input_ids": [ord(character) for character in text]}


@pytest.fixture
def characters():
    return CharacterTokenizer()


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text or JSONL rows, and returns the path."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture
def load(characters):
    def load(*sources, rows=10_000, max_tokens=1_000, seed=0, token_limit=None, tokenizer=characters, **flags):
        return load_corpus(
            sources,
            tokenizer,
            rows=rows,
            max_tokens=max_tokens,
            seed=seed,
            options=ReadOptions(**flags),
            token_limit=token_limit,
        )

    return load


@pytest.fixture
def texts(load):
    """The examples as sorted text, with a bar where the answer starts."""

    def texts(*sources, **settings):
        found = []
        for example in load(*sources, **settings).examples:
            text, start = "".join(map(chr, example.ids)), example.answer_start
            found.append(f"{text[:start]}|{text[start:]}" if start else text)
        return sorted(found)

    return texts


@pytest.fixture
def refusal():
    """The message with which the quick check refuses a source."""

    def refusal(source, **flags):
        with pytest.raises(InputError) as caught:
            check_sources([source], ReadOptions(**flags))
        return str(caught.value)

    return refusal


@pytest.fixture
def pretrained():
    def pretrained(name):
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(name, local_files_only=True)
        except (OSError, ValueError):
            return AutoTokenizer.from_pretrained(name)

    return pretrained
