import random
from dataclasses import replace

import pytest
import torch

import holdback
from holdback.trace.match.decision import Control, WeightEvidence, decide_from_weights
from holdback.trace.match.report import report_match
from holdback.trace.match.result import Slope
from tests.support import suspects, taught, tiny
from tests.support.stored import STORED


def control(slope, *, name="base", public=True, similarity=0.99):
    found = Slope(removed=0, slope=slope, stderr=0.001, residual=abs(1 - slope), unevenness=1, matrices=28)
    return Control(name=name, public=public, similarity=similarity, slopes=(found,))


def evidence(*controls, **changes):
    whole = WeightEvidence(
        similarity=0.99,
        highest_similarity=1,
        share_compared=1,
        share_found=1,
        has_more_matrices=False,
        same_width=True,
        embedding_is_unrelated=False,
        is_exact_copy=False,
        ancestry="known",
        controls=controls,
        base_is_assumed=False,
    )
    return replace(whole, **changes)


def test_nobody_is_cleared_by_what_was_not_compared_or_accused_of_what_an_ancestor_explains():
    draw, seen = random.Random(0), set()
    for _ in range(3000):
        slopes = draw.choices([0, 0.6, 1], k=draw.randint(1, 3))
        compared = draw.choice([0, 0.3, 1])
        similarity = draw.choice([0, 0.5, 0.99]) if compared else None
        found = evidence(
            *(control(slope, public=draw.random() < 0.5) for slope in slopes),
            similarity=similarity,
            highest_similarity=similarity,
            share_compared=compared,
            share_found=compared * draw.choice([0.5, 1]),
            embedding_is_unrelated=draw.random() < 0.5,
            ancestry=draw.choice(["known", "known", "unusable", "not_named"]),
            base_is_assumed=draw.random() < 0.2,
        )
        origin = decide_from_weights(found).origin
        seen.add(origin)
        if origin == "yours":
            assert (set(slopes), found.ancestry, similarity) == ({1}, "known", 0.99)
        if origin == "base":
            assert (0 in slopes, found.share_found, found.base_is_assumed) == (True, 1, False)
        if origin == "unrelated":
            assert (compared, similarity, found.embedding_is_unrelated) == (1, 0, True)
    assert seen == {"yours", "base", "unrelated", None}


def test_a_model_that_is_no_ancestor_is_no_control():
    stranger = control(0.5, similarity=0)
    assert decide_from_weights(evidence(stranger, control(1))).origin == "yours"
    assert decide_from_weights(evidence(stranger)).code == "far_from_base"


def test_a_public_ancestor_that_explains_the_suspect_is_named_before_a_private_one():
    controls = control(0, name="stage", public=False), control(0, name="public")
    assert decide_from_weights(evidence(*controls)).control.name == "public"


def test_the_nearer_base_that_the_files_name_is_a_control_whatever_base_says(trained, changed, tmp_path):
    network = suspects.load(near := changed(trained.base, lambda each: suspects.add_noise(each, 0.3)))
    for matrix in suspects.matrices(network):
        matrix += 0.005 * matrix.std() * torch.randn(matrix.shape, generator=torch.Generator().manual_seed(1))
    mine = tiny.save(network, tmp_path / "mine")
    assert holdback.match(mine, near, base=trained.base).origin == "yours"
    (mine / "README.md").write_text(f"---\nbase_model: {near}\n---\n")
    result = holdback.match(mine, near, base=trained.base)
    assert (result.origin, result.lineage.base, set(result.bases)) == (
        "base",
        str(near),
        {str(near), str(trained.base)},
    )
    assert f"{near}. That model is not known to be public" in report_match(result).headline
    assert holdback.match(mine, mine, base=trained.base).origin == "yours"


def test_a_model_that_learnt_from_the_owners_text_is_not_cleared(trained, changed):
    answers = taught.sentences(200, 9, ["takes", "finds", "moves"])
    student = changed(trained.base, lambda network: taught.teach(network, answers, 3e-4))
    result = holdback.match(trained.victim, student, base=trained.base)
    report = report_match(result)
    assert (result.origin, "not from your model" in report.headline) == ("base", False)
    assert "does not rule out that it was trained on your model's answers" in report.headline
    assert "The matrices that were compared hold 100% of the weights in your model's layers." in report.details


@pytest.mark.parametrize("name", ["match", "match-weights"])
def test_a_stored_result_claims_no_share_that_it_did_not_record(name):
    result = holdback.load_result(STORED / "format-1" / name)
    assert result.origin_code is None
    assert not any("were compared" in line for line in report_match(result).details)
