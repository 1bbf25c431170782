"""`align` against checkpoints that were disguised by other code than holdback's, and against its own defences."""

import copy

import pytest
import torch

import holdback
from holdback.core.errors import InputError
from holdback.core.option_groups import LoadOptions
from holdback.defences.defence import PrivateLayers
from holdback.defences.obfuscation import Permuted, Rotated, permute, rotate
from holdback.model.alignment import align
from holdback.model.opening import open_model
from holdback.model.stitching import StitchedModel, assemble
from holdback.model.weights import RandomInit
from tests.support import plain, taught, tiny

IDS = torch.randint(2, 258, (2, 20), generator=torch.Generator().manual_seed(0))


def weights_of(folder):
    return open_model(str(folder), LoadOptions(device="cpu")).weights


@torch.no_grad()
def logits(weights, borrowed=None):
    stitched = StitchedModel.whole(weights)
    return assemble(stitched.replacing([0], borrowed) if borrowed else stitched)(input_ids=IDS, use_cache=False).logits


def gap(found, wanted):
    return float((found.detach() - wanted.detach()).norm() / wanted.detach().norm())


@torch.no_grad()
def tuned(network, amount=0.002):
    network, generator = copy.deepcopy(network), torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter += amount * torch.randn(parameter.shape, generator=generator)
    return network


@torch.no_grad()
def disguised_llama(network, turn, scale=1.0):
    """By hand: fold the gains, take the stream to scale · x · turn, and shuffle and scale neurons and heads."""
    network = copy.deepcopy(network)
    body, generator = network.model, torch.Generator().manual_seed(1)
    network.config.rms_norm_eps *= scale**2
    body.embed_tokens.weight.copy_(scale * body.embed_tokens.weight @ turn)
    reading = [(body.norm, [network.lm_head])]
    for layer in body.layers:
        attention, mlp = layer.self_attn, layer.mlp
        reading.append((layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]))
        reading.append((layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]))
        order, sizes = torch.randperm(64, generator=generator), torch.randn(64, 1, generator=generator).exp() * -1
        mlp.gate_proj.weight.copy_(mlp.gate_proj.weight[order])
        mlp.up_proj.weight.copy_(mlp.up_proj.weight[order] * sizes)
        mlp.down_proj.weight.copy_(scale * turn.T @ mlp.down_proj.weight[:, order] / sizes.T)
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj):
            linear.weight.copy_(linear.weight.roll(len(linear.weight) // 2, 0))
        attention.o_proj.weight.copy_(scale * turn.T @ attention.o_proj.weight.roll(16, 1))
    for norm, readers in reading:
        for reader in readers:
            reader.weight.copy_(reader.weight * norm.weight @ turn)
        norm.weight.fill_(1)
    return network


def turns():
    generator, plane = torch.Generator().manual_seed(0), torch.eye(32)
    slight = 0.03 * torch.randn(32, 32, generator=generator)
    plane[:2, :2] = torch.tensor([[0.6, 0.8], [-0.8, 0.6]])
    return {
        "rotated": (torch.linalg.qr(torch.randn(32, 32, generator=generator))[0], 1),
        "rotated and shrunk": (torch.linalg.qr(torch.randn(32, 32, generator=generator))[0], 0.01),
        "permuted, flipped and grown": (-torch.eye(32)[torch.randperm(32, generator=generator)], 5),
        "two channels swapped": (torch.eye(32)[[1, 0, *range(2, 32)]], 1),
        "one plane turned": (plane, 1),
        "slightly rotated": (torch.linalg.matrix_exp(slight - slight.T), 1),
        "only the insides": (torch.eye(32), 1),
    }


@pytest.fixture(scope="module")
def options(trained):
    return {"data": trained.data, "base": trained.base, "samples": 12, "seeds": 1, "fit_tokens": 0, "distil_tokens": 0}


@pytest.fixture(scope="module")
def undisguised(trained, options):
    return holdback.plan(trained.victim, **options)


@pytest.mark.parametrize("case", turns())
def test_plan_sees_through_a_checkpoint_that_its_owner_disguised(trained, options, undisguised, tmp_path, case):
    victim = plain.load(trained.victim)
    folder = tiny.save(disguised_llama(victim, *turns()[case]), tmp_path)
    assert gap(plain.load(folder)(IDS).logits, victim(IDS).logits) < 1e-4

    result = holdback.plan(folder, **options)
    assert result.bases[0].alignment == "aligned"
    assert undisguised.base_curve[0].recovery > 0.5
    assert result.base_curve[0].recovery == pytest.approx(undisguised.base_curve[0].recovery, abs=0.03)
    assert [attack.name for attack in result.attacks] == ["skip", "align"]
    assert {each.name: each.verdict for each in result.deployments}["hosted"] == "leaks"


@pytest.mark.parametrize("case", ["rotated and shrunk", "only the insides"])
def test_a_disguised_copy_is_given_back_tensor_for_tensor(trained, tmp_path, case):
    owner = weights_of(trained.victim)
    found = align(weights_of(tiny.save(disguised_llama(plain.load(trained.victim), *turns()[case]), tmp_path)), owner)
    assert {"permuted neurons", "scaled neurons", "permuted heads"} <= set(found.changes)
    for own, wanted in ((found.published.layer(2), owner.layer(2)), (found.published.shell(), owner.shell())):
        pairs = zip(own.parameters(), wanted.parameters(), strict=True)
        assert max(gap(*pair) for pair in pairs if not pair[0].is_meta) < 1e-3


@pytest.mark.parametrize(
    ("family", "defence"),
    [
        *((family, Rotated) for family in ("qwen2", "phi3", "gpt2", "gpt_neox", "falcon", "mixtral", "mamba")),
        *((family, Permuted) for family in ("gemma2", "olmo2", "bloom")),
    ],
)
def test_each_defence_keeps_the_outputs_and_is_undone(tiny_folder, tmp_path, family, defence):
    base = weights_of(tiny_folder(family))
    victim = weights_of(tiny.save(tuned(plain.load(tiny_folder(family)), 0.001), tmp_path))
    shipped, wanted = defence((0,)).deployed(victim), logits(victim, base)
    assert gap(logits(shipped), logits(victim)) < 1e-4
    assert gap(logits(shipped, base), wanted) > 0.1

    # The public weights raise if a private layer is read.
    found = align(defence((0,)).public(victim), base, range(1, 4))
    assert found.outcome == "aligned"
    assert gap(logits(shipped, found.reference), wanted) < 0.03
    assert gap(logits(found.reference), logits(base)) < 1e-3


def test_heads_that_are_much_alike_are_told_apart(trained):
    victim = weights_of(trained.victim)
    back = align(Rotated((0,), seed=1).deployed(victim), victim).published
    for index in range(4):
        assert max(map(gap, back.layer(index).parameters(), victim.layer(index).parameters())) < 1e-3


def test_a_model_that_was_only_tuned_is_left_exactly_as_it_is(trained):
    victim, base = weights_of(trained.victim), weights_of(trained.base)
    found = align(victim, base)
    assert (found.outcome, found.changes, found.reference) == ("same", (), base)
    for index in range(4):
        assert all(map(torch.equal, found.published.layer(index).parameters(), victim.layer(index).parameters()))


def test_an_unrelated_base_is_named_so_and_not_touched(trained, tiny_folder, tmp_path):
    victim = weights_of(trained.victim)
    sibling = taught.teach(tiny.perturbed(tiny.config_of("llama"), seed=5), taught.sentences(200), 1e-2)
    wider = tiny.perturbed(tiny.config_of("llama", hidden_size=64))
    others = [weights_of(tiny.save(each, tmp_path / name)) for name, each in (("same", sibling), ("wide", wider))]
    for other in (*others, RandomInit(victim.architecture, 7)):
        found = align(victim, other)
        assert (found.outcome, found.reference, found.published) == ("unrelated", other, victim)


def test_neurons_show_a_descent_that_a_far_tuned_embedding_hides(tiny_folder, tmp_path):
    far = weights_of(tiny.save(tuned(plain.load(tiny_folder()), 0.06), tmp_path))
    found = align(rotate(permute(far, 0), 0), weights_of(tiny_folder()))
    assert (found.outcome, found.similarity < 0.9) == ("aligned", True)


def test_a_new_embedding_does_not_make_the_layers_unrelated(tiny_folder, tmp_path):
    network = tuned(plain.load(tiny_folder()))
    torch.nn.init.normal_(network.get_input_embeddings().weight, std=0.1)
    assert align(weights_of(tiny.save(network, tmp_path)), weights_of(tiny_folder())).outcome == "same"


def test_what_cannot_be_done_is_said(tiny_folder):
    with pytest.raises(InputError, match="cannot be rotated"):
        rotate(weights_of(tiny_folder("gemma2")), 0)
    projected = weights_of(tiny_folder("opt_350m"))
    assert align(permute(projected, 0), projected).outcome == "failed"
    assert align(projected, projected).outcome == "same"
    hidden = PrivateLayers((0, 1, 2, 3), has_shell=False).public(projected)
    assert align(hidden, projected, ()).outcome == "failed"
