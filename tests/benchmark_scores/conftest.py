import json
from pathlib import Path
from typing import Any

import pytest
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from tests.support import plain, tiny


@pytest.fixture(scope="session")
def benchmark_data(sample_data: Path) -> Path:
    return sample_data / "benchmarks"


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Random weights with GPT-2's tokenizer. Its replies depend on the whole prompt."""
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", model_max_length=2048)
    return save_random_model(tokenizer, tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def narrow_folder(small_folder: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """With GPT-2's first 4,000 tokens alone, since the logits of long prompts are most of the work."""
    whole = json.loads((small_folder / "tokenizer.json").read_text())["model"]
    vocabulary = {token: number for token, number in whole["vocab"].items() if number < 4000}
    merges = [tuple(pair) for pair in whole["merges"][: 4000 - 256]]
    tokenizer = GPT2Tokenizer(vocab=vocabulary | {"<|endoftext|>": 4000}, merges=merges, model_max_length=2048)
    return save_random_model(tokenizer, tmp_path_factory.mktemp("narrow"))


def save_random_model(tokenizer: Any, folder: Path) -> Path:
    end = tokenizer.eos_token_id
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "max_position_embeddings": 2048}
    model = tiny.perturbed(tiny.config_of("gpt_neox", **sizes, bos_token_id=end, eos_token_id=end, pad_token_id=end))
    model.get_output_embeddings().weight.data[end] *= 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def small(small_folder: Path) -> tuple[Any, Any]:
    return plain.load(small_folder), AutoTokenizer.from_pretrained(small_folder)


@pytest.fixture
def short_context_model(small: tuple[Any, Any]) -> Any:
    """Its positions are a table, so a single token too many is an error."""
    config = GPT2Config(
        vocab_size=len(small[1]),
        n_positions=16,
        n_embd=8,
        n_layer=1,
        n_head=1,
        bos_token_id=0,
        eos_token_id=0,
    )
    return GPT2LMHeadModel(config).eval()
