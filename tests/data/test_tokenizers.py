"""Real tokenizers: special tokens, chat templates and the built-in sample."""

from collections import Counter

import pytest

from holdback.core.errors import InputError

TURNS = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Name a colour"},
    {"role": "assistant", "content": "Green"},
]
CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def instruct(pretrained):
    """GPT-2's tokenizer, made ready for chat as a fine-tuning script would."""
    tokenizer = pretrained("distilbert/distilgpt2")
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    tokenizer.chat_template = CHATML
    return tokenizer


def test_chat_goes_through_the_template(instruct, save, load):
    (example,) = load(save("a.jsonl", [{"messages": TURNS}]), tokenizer=instruct).examples
    assert list(example.ids) == instruct.apply_chat_template(TURNS)["input_ids"]
    assert instruct.decode(example.ids[example.answer_start :]) == "Green<|im_end|>\n"


def test_every_example_has_one_beginning_token(instruct, save, load):
    instruct.add_bos_token = True
    assert instruct("a")["input_ids"][0] == instruct.bos_token_id
    instruct.chat_template = "{{ bos_token }}{% for message in messages %}{{ message.content }}\n{% endfor %}"
    rows = [{"messages": TURNS}, {"text": "Plain words"}, {"prompt": "Two and two:", "completion": "four"}]
    for example in load(save("a.jsonl", rows), tokenizer=instruct).examples:
        assert example.ids[0] == instruct.bos_token_id
        assert example.ids.count(instruct.bos_token_id) == 1


def test_a_row_that_the_template_rejects_is_skipped(instruct, save, load):
    guard = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    instruct.chat_template = guard + instruct.chat_template
    rejected = {"messages": [{"role": "system", "content": "Be brief"}, *TURNS]}
    summary = load(save("a.jsonl", [rejected, {"messages": TURNS}]), tokenizer=instruct).summaries[0]
    assert (summary.skipped, summary.sampled) == (1, 1)
    assert summary.notes == ("1 row skipped: rejected by the chat template: No system role",)
    with pytest.raises(InputError, match="No system role"):
        load(save("b.jsonl", [rejected]), tokenizer=instruct)


def test_the_answer_starts_on_a_whole_token(pretrained, save, load):
    tokenizer = pretrained("distilbert/distilgpt2")
    path = save("a.jsonl", [{"prompt": "The capital of France is ", "completion": "Paris"}])
    (example,) = load(path, tokenizer=tokenizer).examples
    assert tokenizer.convert_ids_to_tokens(example.ids[example.answer_start :]) == ["ĠParis"]


def test_the_built_in_sample(instruct, load):
    corpus = load(tokenizer=instruct)
    (summary,) = corpus.summaries
    assert (summary.source, summary.shape, summary.notes) == ("built-in sample (model-written)", "mixed", ())
    assert (summary.rows, summary.sampled, summary.skipped) == (140, 140, 0)
    kinds = Counter(
        "chat" if example.ids[0] == instruct.bos_token_id else "choice" if example.answer_start else "prose"
        for example in corpus.examples
    )
    assert kinds == {"chat": 50, "choice": 40, "prose": 50}
    assert sum(50 <= len(example.ids) <= 110 for example in corpus.examples) > 120


def test_built_in_instructions_use_headings_without_a_template(texts):
    assert sum(text.startswith("### Instruction:\n") for text in texts()) == 50
