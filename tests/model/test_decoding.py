"""The decoder against whole forward passes over one unpadded row at a time."""

import json
import shutil

import pytest
import torch

from holdback.core.option_groups import LoadOptions
from holdback.model.decoder import Decoder, draw_tokens
from holdback.model.decoding import end_tokens
from holdback.model.opening import open_model
from holdback.model.states import sample_continuations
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
    decoder = Decoder(network, prompts, 3, {END})
    for step in range(3):
        assert sorted(decoder.rows) == [row for row, answer in enumerate(answers) if step < len(answer)]
        wanted = torch.stack([whole[row][len(prompts[row]) - 1 + step] for row in decoder.rows])
        torch.testing.assert_close(decoder.next_logits(), wanted, atol=1e-4, rtol=1e-3)
        decoder.extend(torch.tensor([answers[row][step] for row in decoder.rows]))
    assert (decoder.rows, decoder.answers) == ([], answers)


@pytest.mark.parametrize("family", tiny.EVERY)
def test_every_family_gives_the_logits_of_a_plain_pass(family):
    assert_decodes_as_plain(network_of(family), PROMPTS)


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


def test_an_answer_ends_at_the_tokens_of_the_generation_config(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "chat")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert end_tokens(open_model(str(folder), LoadOptions(device="cpu"))) == {END, 7, 9}
