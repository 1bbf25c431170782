"""The decoder against whole forward passes over one unpadded row at a time."""

import json
import shutil

import pytest
import torch
from transformers import AttentionInterface

from holdback.core.option_groups import LoadOptions
from holdback.model import packing, padded_attention
from holdback.model.answerer import Answerer
from holdback.model.decoder import Decoder, decoding
from holdback.model.decoding import AnswerRequest, end_tokens
from holdback.model.opening import open_model
from holdback.model.states import sample_continuations
from holdback.model.vocabulary_search import draw_tokens, likeliest
from tests.support import tiny

SHARED = (5, 6, 7)
PROMPTS = [(*SHARED, 8), (*SHARED, *range(20, 29)), (*SHARED, 9, 10), (*SHARED, 9, 10)]
END = 1


def network_of(family):
    return tiny.perturbed(tiny.config_of(family))


@torch.no_grad()
def assert_decodes_as_plain(network, prompts):
    """Row 0 ends after one token and row 2 after two, so that later rows move into their places."""
    answers = [[END], [40, 41, 42], [50, END], [60, 61, 62]]
    whole = [network(input_ids=torch.tensor([[*p, *a]])).logits[0] for p, a in zip(prompts, answers, strict=True)]
    with decoding(packing.pack_for_decoding(network)):
        decoder = Decoder(network, prompts, 3, {END})
        for step in range(3):
            assert sorted(decoder.rows) == [row for row, answer in enumerate(answers) if step < len(answer)]
            wanted = torch.stack([whole[row][len(prompts[row]) - 1 + step] for row in decoder.rows])
            torch.testing.assert_close(decoder.next_logits(), wanted, atol=1e-4, rtol=1e-3)
            decoder.extend(torch.tensor([answers[row][step] for row in decoder.rows]))
    assert (decoder.rows, decoder.answers) == ([], answers)


@pytest.fixture
def as_if_large(monkeypatch):
    """A tiny model takes the routes of a large one."""
    monkeypatch.setattr(packing, "_SMALL_MATRIX", 0)
    monkeypatch.setattr(padded_attention, "_BYTES_PER_CALL", 1)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("family", tiny.EVERY)
def test_every_family_gives_the_logits_of_a_plain_pass(family):
    assert_decodes_as_plain(network_of(family), PROMPTS)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_too_large_for_a_second_copy_of_its_weights(family, monkeypatch):
    monkeypatch.setattr(packing, "_MOST_PACKED_PARAMETERS", 0)
    assert_decodes_as_plain(network_of(family), PROMPTS)


@pytest.mark.usefixtures("as_if_large")
def test_attention_reads_no_padding_and_is_put_back(monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    masks = []

    def watched(*arguments, attn_mask, **more):
        masks.append(attn_mask)
        return attend(*arguments, attn_mask=attn_mask, **more)

    network = network_of("llama")
    before = AttentionInterface()["sdpa"]
    with decoding(network):
        decoder = Decoder(network, PROMPTS, 3)
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
        decoder.next_logits()
    assert all(mask.all() for mask in masks)
    assert sum(mask.numel() for mask in masks) == network.config.num_hidden_layers * sum(map(len, PROMPTS))
    assert AttentionInterface()["sdpa"] is before


@pytest.mark.parametrize("prompts", [[(5,), (6, 7, 8), (9,), (9, 3)], [(5,), (6,), (7,), (8,)], [SHARED] * 4])
def test_prompts_of_one_token_and_equal_prompts(prompts):
    assert_decodes_as_plain(network_of("llama"), prompts)


def test_a_shared_prefix_and_a_repeated_prompt_are_read_once():
    network = network_of("llama")
    read = []
    network.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.extend(ids[0].flatten().tolist()))
    sample_continuations(network, PROMPTS, 1, seed=0)
    assert [read.count(token) for token in (*SHARED, 9)] == [1, 1, 1, 1]


def test_ending_rows_changes_no_other_answer():
    network = network_of("llama")
    ends = range(30)
    unstopped = sample_continuations(network, PROMPTS, 20, seed=0)
    lengths = [next((at + 1 for at, token in enumerate(answer) if token in ends), 20) for answer in unstopped]
    assert len(set(lengths)) > 2
    wanted = [answer[:length] for answer, length in zip(unstopped, lengths, strict=True)]
    assert sample_continuations(network, PROMPTS, 20, seed=0, ends=ends) == wanted


def test_tokens_are_drawn_in_proportion_to_their_chances():
    evenly = (torch.arange(100) + 0.5) / 100
    tokens = draw_tokens(torch.tensor([0.1, 0, 0.6, 0.3]).repeat(100, 1), evenly)
    assert tokens.bincount().tolist() == [10, 0, 60, 30]


@pytest.mark.parametrize("size", [5, 256, 1000])
def test_a_draw_falls_where_it_does_in_the_exact_cumulative_sum(size):
    generator = torch.Generator().manual_seed(0)
    chances = torch.rand(500, size, generator=generator) ** 4
    draws = torch.rand(500, generator=generator)
    edges = chances.double().cumsum(1)
    assert draw_tokens(chances, draws).tolist() == (edges < draws[:, None] * edges[:, -1:]).sum(1).tolist()


def test_the_extreme_draws_give_tokens_that_have_a_chance():
    chances = torch.zeros(2, 700)
    chances[:, [200, 300, 500]] = torch.tensor([0.3, 0.6, 0.1])
    assert draw_tokens(chances, torch.tensor([0.0, 1.0])).tolist() == [200, 500]


@pytest.mark.parametrize(("size", "count"), [(3, 5), (256, 1), (300, 5), (1000, 5), (1000, 200)])
def test_the_likeliest_tokens_are_those_of_a_whole_sort(size, count):
    logprobs = torch.stack([torch.randperm(size), torch.arange(size), -torch.arange(size)]).float()
    wanted = logprobs.sort(descending=True)
    ids, values = likeliest(logprobs, count)
    assert ids.tolist() == wanted.indices[:, :count].tolist()
    assert values.tolist() == wanted.values[:, :count].tolist()


def test_answers_do_not_depend_on_their_batches_and_come_to_the_tokens_asked_for(tiny_folder, monkeypatch):
    model = open_model(str(tiny_folder()), LoadOptions(device="cpu"))

    def answers():
        answerer = Answerer(model, AnswerRequest(max_tokens=4), PROMPTS, 4, counts_prompts=False)
        assert sum(answerer.draw_up_to(30)) == 30
        assert sum(len(answer.ids) for answer in answerer.answers) >= 30
        return [(answer.prompt, answer.ids) for answer in answerer.answers[:8]]

    at_once = answers()
    assert [prompt for prompt, _ in at_once] == PROMPTS * 2
    monkeypatch.setattr("holdback.model.decoding._MOST_ROWS", 3)
    assert answers() == at_once


def test_an_answer_ends_at_the_tokens_of_the_generation_config(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "chat")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert end_tokens(open_model(str(folder), LoadOptions(device="cpu"))) == {END, 7, 9}
