"""What `split` tells its owner, what it makes of a base or an adapter, and what it keeps out of the public bundle."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
import transformers

import holdback
from holdback import InputError, LeakError
from holdback.core.codec import to_json
from holdback.core.option_groups import LoadOptions
from holdback.defences.defence import PrivateLayers
from holdback.model.opening import open_model
from holdback.model.tensors import Tensors
from holdback.ship.bundles import open_bundle
from holdback.ship.split.leaks import refuse_leaks
from holdback.ship.split.report import report_split
from tests.deployment import deployed
from tests.deployment.deployed import changed_copy
from tests.support import made_up, plain, tiny
from tests.support.refusals import assert_refused
from tests.support.students import write_keys


def split(model, out, **flags):
    return holdback.split(model, **{"private": "0-1", "device": "cpu", "out": out, **flags})


def said(result):
    report = report_split(result)
    return " ".join([report.headline, *report.details, report.caveat])


def stored(result, folder):
    folder.mkdir()
    (folder / "result.json").write_text(to_json(result))
    return folder


def published(out):
    return b"".join(path.read_bytes() for path in (out / "public").iterdir())


@pytest.fixture(scope="module")
def hardened(tiny_folder, tmp_path_factory):
    """All of its difference from the tiny llama is in layer 1."""
    name = "model.layers.1.mlp.up_proj.weight"
    folder = tmp_path_factory.mktemp("hardened") / "model"
    return changed_copy(tiny_folder(), folder, lambda own: own | {name: own[name] * 1.1})


def test_with_no_check_it_says_so_first_and_does_not_advise_publishing(command, tiny_folder):
    done = command(f"split {tiny_folder()} --private 0 --out halves")

    assert done.code == 0
    opening = " ".join(done.out.partition("Split with")[0].split())
    assert "Not checked, so do not publish" in opening
    assert "If it is a fine-tune, public/ holds your tuned layers" in opening
    assert "holdback check" in done.out
    assert "Publish public/" not in done.out


def test_beside_a_plans_leak_nothing_is_written_until_it_is_accepted(command, halves, tiny_folder, tmp_path):
    model = holdback.load_result(halves()).model
    stored(replace(made_up.PLAN, model=model), tmp_path / "plan")

    assert_refused(command(f"split {tiny_folder()} --plan plan --out halves --quiet"), "leaks.*--accept-leak", code=1)
    assert not list(tmp_path.glob("halves/[!.]*"))
    done = command(f"split {tiny_folder()} --plan plan --out halves --accept-leak")

    result = holdback.load_result(tmp_path / "halves")
    assert (done.code, result.assessment.verdict, result.hosted_assessment.verdict) == (0, "leaks", "leaks")
    assert report_split(result).headline.startswith("Do not publish public/. A split with layer 0 private leaks")
    assert "Publish public/" not in done.out


def test_only_runs_that_all_hold_let_it_advise_publishing(halves, tiny_folder, tmp_path):
    def run(name, attacks=None, model=None):
        model = model or holdback.load_result(halves()).model
        return stored(made_up.verification(attacks, model=model, layers=(0, 1)), tmp_path / name)

    holding, subset = run("holding"), run("subset", [made_up.attack("skip")])
    leaking, out = run("leaking", [made_up.attack("boundary", "leaks")]), tmp_path / "out"

    assert "Publish public/ alone" in said(split(tiny_folder(), out, verified=holding))
    for evidence in (subset, [holding, leaking]):
        with pytest.raises(LeakError, match="which an earlier run wrote"):
            split(tiny_folder(), out, verified=evidence)
    assert said(split(tiny_folder(), out, verified=subset, accept_leak=True)).startswith("Do not publish public/ yet")
    both = split(tiny_folder(), out, verified=[holding, leaking], accept_leak=True)
    assert (both.assessment.verdict, both.hosted_assessment.verdict) == ("leaks", "holds")
    assert "Publish public/" not in said(both)
    with pytest.raises(InputError, match="is for other weights"):
        split(tiny_folder(), tmp_path / "other", verified=run("foreign", model=made_up.MODEL))
    assert not list(tmp_path.glob("other/p*"))


def test_a_hardened_model_is_recorded_as_its_base(hardened, tiny_folder, tmp_path):
    split(hardened, tmp_path)
    result = split(hardened, tmp_path, base=tiny_folder())

    assert (result.base_equality.equal, result.base_equality.tensors) == (True, result.public.tensors)
    assert (result.assessment.verdict, result.hosted_assessment.verdict) == ("inconclusive", "holds")
    assert said(result).startswith("You may publish public/ and serve answers alone")
    assert "A customer of a split can still copy it" in said(result)
    public, private = (open_bundle(str(tmp_path / kind), kind) for kind in ("public", "private"))
    assert public.is_sealed_by(private)
    assert public.manifest.base_equality == private.manifest.base_equality
    assert public.manifest.base_equality == replace(result.base_equality, base=tiny_folder().name)
    assert f"All 21 tensors here equal those of the base model `{tiny_folder().name}`" in published(tmp_path).decode(
        errors="replace"
    )
    assert str(tiny_folder().parent).encode() not in published(tmp_path)

    assert split(hardened, tmp_path, accept_leak=True).assessment.base == "named"

    with deployed.served(tmp_path) as url:
        holdback.load(tmp_path / "public", url, device="cpu").save_pretrained(tmp_path / "tuned")
    assert open_bundle(str(tmp_path / "tuned"), "public").manifest.base_equality is None
    assert "equal those" not in (tmp_path / "tuned" / "README.md").read_text()


def test_attacks_that_failed_do_not_pass_a_model_whose_base_is_unknown(halves, tiny_folder, tmp_path):
    run = made_up.verification(model=holdback.load_result(halves()).model, layers=(0, 1), base="unknown")
    evidence = stored(run, tmp_path / "run")

    result = split(tiny_folder(), tmp_path / "out", verified=evidence)

    assert (result.assessment.verdict, result.hosted_assessment.verdict) == ("inconclusive", "inconclusive")
    assert said(result).startswith("Do not publish public/ yet")


def test_a_stored_comparison_with_the_base_is_made_again(hardened, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, base = shutil.copytree(hardened, tmp_path / "model"), shutil.copytree(tiny_folder(), tmp_path / "base")
    holdback.check(model, base="base", deployment="hosted", keys=write_keys(tmp_path), out="checked")
    assert split(model, "unchanged", verified="checked").base_equality.equal

    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    with pytest.raises(LeakError):
        split(model, "edited", verified="checked")
    with pytest.raises(InputError, match="not found again"):
        split(model, "edited", verified="checked", no_base=True)

    shutil.rmtree(base)
    with pytest.raises(InputError, match=r"not found again.*--base"):
        split(model, "edited", verified="checked")
    name = "model.layers.0.mlp.up_proj.weight"
    changed_copy(model, base, lambda own: own | {name: own[name] * 2})
    with pytest.raises(InputError, match="not found again"):
        split(model, "edited", verified="checked")
    assert not list(tmp_path.glob("edited/[!.]*"))


def test_a_joined_model_still_has_a_base(hardened, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    split(hardened, tmp_path / "out", base=tiny_folder())
    holdback.join(tmp_path / "out" / "public", tmp_path / "out" / "private", out=tmp_path / "joined")

    with pytest.raises(LeakError):
        split(tmp_path / "joined" / "model", tmp_path / "again", private=0)


def test_a_changed_public_layer_is_not_written_unchecked(hardened, tiny_folder, tmp_path):
    with pytest.raises(LeakError, match="not tried against"):
        split(hardened, tmp_path / "short", private=0, base=tiny_folder())
    assert not list(tmp_path.glob("short/[!.]*"))
    short = split(hardened, tmp_path / "short", private=0, base=tiny_folder(), accept_leak=True)

    assert (short.base_equality.differing, short.hosted_assessment.verdict) == (1, "inconclusive")
    assert "give away nothing" not in said(short)
    assert "differs from the base model" in (tmp_path / "short" / "public" / "README.md").read_text()


def test_a_base_that_only_the_card_names_may_be_out_of_reach(hardened, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (shutil.copytree(hardened, tmp_path / "model") / "README.md").write_text("---\nbase_model: nobody/gone\n---\n")

    with pytest.raises(LeakError):
        split(tmp_path / "model", tmp_path / "out")
    result = split(tmp_path / "model", tmp_path / "out", accept_leak=True)

    assert (result.base_equality, result.assessment.base) == (None, "named")
    assert "nobody/gone, which could not be used" in result.not_tried[-1]
    with pytest.raises(InputError):
        split(hardened, tmp_path / "typo", base=tmp_path / "absent")


def test_an_adapter_is_split_as_its_merged_model(tiny_folder, tmp_path):
    fields = {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [0, 1]}
    tuned = tiny.save_lora(tiny_folder(), tmp_path / "adapter", **fields)

    result = split(tmp_path / "adapter", tmp_path / "out", base=tiny_folder())
    holdback.join(tmp_path / "out" / "public", tmp_path / "out" / "private", out=tmp_path / "joined")

    assert result.base_equality.equal
    assert str(tiny_folder().parent).encode() not in published(tmp_path / "out")
    merged = tuned.merge_and_unload()
    torch.testing.assert_close(plain.load(tmp_path / "joined" / "model").state_dict(), merged.state_dict())
    with deployed.served(tmp_path / "out") as url:
        model = holdback.load(tmp_path / "out" / "public", url, device="cpu")
        deployed.assert_generates_alike(model, merged, deployed.prompts())


def test_the_public_bundle_is_what_the_attacks_are_given(halves, tiny_folder):
    options = LoadOptions(device="cpu")
    attacked = PrivateLayers((0, 1)).public(open_model(str(tiny_folder()), options).weights)
    written = open_bundle(str(halves() / "public"), "public").weights(options)

    for index in (2, 3):
        torch.testing.assert_close(
            written.layer(index).state_dict(), attacked.layer(index).state_dict(), atol=0, rtol=0
        )
    with pytest.raises(InputError, match="missing tensors"):
        written.layer(1)


def test_no_local_path_is_published_and_git_ignores_the_private_half(tiny_folder, tmp_path):
    folder, place = shutil.copytree(tiny_folder(), tmp_path / "model"), "/home/dana/secret-project/run-7"
    for name, key in [
        ("config.json", "_name_or_path"),
        ("config.json", "base_model_name_or_path"),
        ("config.json", "teacher"),
        ("generation_config.json", "_name_or_path"),
        ("tokenizer_config.json", "name_or_path"),
        ("tokenizer_config.json", "cache_dir"),
    ]:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {key: place}))
    subprocess.run(["git", "init", "-q", tmp_path], check=True)

    split(folder, tmp_path)
    holdback.join(tmp_path / "public", tmp_path / "private", out=(joined := tmp_path / "joined"))
    (joined / ".gitignore").unlink()

    assert b"secret-project" not in published(tmp_path)
    seen = subprocess.run(["git", "ls-files", "-o", "--exclude-standard"], cwd=tmp_path, capture_output=True).stdout
    assert b"public/config.json" in seen
    assert b"private/" not in seen
    assert b"joined/model/" not in seen


def test_the_seal_needs_more_than_the_weights(halves, tiny_folder, tmp_path):
    split(tiny_folder(), tmp_path)
    ours, theirs = (open_bundle(str(out / "private"), "private") for out in (halves(), tmp_path))

    assert not open_bundle(str(tmp_path / "public"), "public").is_sealed_by(ours)
    assert ours.manifest.secret not in (theirs.manifest.secret, ours.tensors.digest())
    assert theirs.manifest.secret not in (tmp_path / "result.json").read_text() + (tmp_path / "report.html").read_text()
    shutil.rmtree(tmp_path / "private")
    with pytest.raises(InputError, match="private bundle that is not beside it"):
        split(tiny_folder(), tmp_path)


class InMemory(Tensors):
    def __init__(self, **tensors):
        self.tensors = tensors

    @property
    def names(self):
        return sorted(self.tensors)

    def read(self, names):
        return {name: self.tensors[name] for name in names}


def noise(*shape, seed=1):
    return 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(
    "disguise",
    [
        lambda secret: secret[10:20],
        lambda secret: secret[:, 7:77].bfloat16(),
        lambda secret: secret.T[5:15].half().bfloat16().float(),
        lambda secret: torch.cat([noise(33, 200), secret, noise(5, 200, seed=2)]),
        lambda secret: torch.cat([noise(300, 13), secret], dim=1),
        lambda secret: torch.stack([noise(200, 300), secret.T]),
    ],
    ids=["rows", "columns", "transposed rows", "fused", "fused by columns", "one expert"],
)
def test_slices_and_fused_tensors_are_found(disguise, sampled, monkeypatch):
    monkeypatch.setattr("holdback.ship.split.leaks._MAX_WINDOWS", 2**13 if sampled else 2**21)
    source = InMemory(secret=noise(300, 200, seed=0).half().float())

    assert refuse_leaks(InMemory(public=noise(300, 200)), source, ["secret"]) == (87 if sampled else 16)
    with pytest.raises(InputError, match="public holds some of the values of the private secret"):
        refuse_leaks(InMemory(other=noise(300, 200), public=disguise(source["secret"])), source, ["secret"])


def test_values_that_layers_share_by_chance_are_no_leak():
    def layer(seed):
        decay = torch.arange(1, 17).log().repeat(64, 1) + noise(64, 16, seed=seed) / 10
        ternary = (50 * noise(256, 256, seed=seed)).round().clamp(-1, 1)
        return {f"gain{seed}": 1 + noise(4096, seed=seed) / 20, f"decay{seed}": decay, f"ternary{seed}": ternary}

    assert refuse_leaks(InMemory(**layer(1)), InMemory(**layer(2)), list(layer(2))) == 16


def test_a_private_buffer_is_guarded_unless_the_config_gives_it(tmp_path):
    fields = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 0}
    config = transformers.AutoConfig.for_model("glm4_moe", **tiny.COMMON, **tiny.LLAMA_LIKE, **fields)
    folder = tiny.save(tiny.perturbed(config), tmp_path / "model")
    split(folder, tmp_path / "untouched")
    buffers = {f"model.layers.{at}.mlp.gate.e_score_correction_bias": noise(4) for at in (0, 3)}

    with pytest.raises(InputError, match=r"holds the values of the private model\.layers\.0\.mlp\.gate\.e_score"):
        split(changed_copy(folder, tmp_path / "copied", lambda own: own | buffers), tmp_path / "out")
