"""`harden`, against the written files as transformers and safetensors read them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import holdback
from holdback import InputError
from holdback.core.run import Run
from holdback.data import load_corpus
from holdback.training.trainer import Trainer
from tests.support import plain, taught, tiny, torchrun
from tests.support.refusals import assert_refused

IDS = torch.tensor([[5, 6, 7, 8, 9]])


def stored(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def changed_layers(folder, base):
    """By bytes. A changed tensor outside the layers is None."""
    ours, theirs = stored(folder), stored(base)
    assert {name: value.dtype for name, value in ours.items()} == {name: value.dtype for name, value in theirs.items()}
    differing = [name for name in ours if not torch.equal(ours[name].view(torch.uint8), theirs[name].view(torch.uint8))]
    return {next((int(step) for step in name.split(".") if step.isdecimal()), None) for name in differing}


def held_out_loss(folder, data, count=20):
    examples = load_corpus([data], tiny.byte_tokenizer(), rows=100, max_tokens=64, seed=0).examples
    rows, network = list(dict.fromkeys(example.ids for example in examples))[:count], plain.load(folder)
    losses = [network(ids := torch.tensor([row]), labels=ids).loss.item() * (len(row) - 1) for row in rows]
    return sum(losses) / sum(len(row) - 1 for row in rows)


def resaved(source, target, change, tokens=(), template=None):
    change(network := plain.load(source))
    tiny.save(network, target)
    (tokenizer := tiny.byte_tokenizer()).add_tokens(list(tokens), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(target)
    return target


def test_the_rest_is_the_base_and_the_gain_is_what_transformers_measures(hardened, trained):
    out, result = hardened
    base, tuned, ours = (held_out_loss(each, trained.data) for each in (trained.base, trained.victim, out / "model"))

    assert changed_layers(out / "model", trained.base) == {0, 1}
    assert (result.private_layers, result.equality.equal, result.verdict) == ((0, 1), True, None)
    assert result.gain_kept == pytest.approx((base - ours) / (base - tuned), abs=1e-4)
    assert result.gain_kept_interval[0] < result.gain_kept < result.gain_kept_interval[1]
    assert result.gain_kept > next(point.gain_kept for point in result.untrained_curve if point.layers == 2) + 0.05
    assert "lm_head.weight" in result.left_behind[0]
    assert f"- {trained.base}" in (out / "model" / "README.md").read_text()
    assert (out / "model" / ".gitignore").exists()
    assert holdback.load_result(out) == result
    page = (out / "report.html").read_text()
    assert "Gain kept against the layers private" in page
    assert "can still copy" in page


def test_trials_spare_full_runs_and_leave_the_chosen_prefix_as_it_would_be(harden, tmp_path, monkeypatch):
    flags = {"train_tokens": 1100, "batch_tokens": 64, "epochs": 2, "scoring_rows": 6}
    hopeless = harden(tmp_path / "searched", keep=1, **flags)
    assert [point.layers for point in hopeless.curve] == [3]
    assert [point.layers for point in hopeless.trials] == [1, 2, 3]
    assert hopeless.trials[2].loss > hopeless.curve[0].loss
    assert "in a short trial" in (tmp_path / "searched" / "report.html").read_text()
    assert len(list((tmp_path / "searched").rglob("*.safetensors"))) == 1
    assert harden(tmp_path / "named", private="0-2", **flags).curve == hopeless.curve

    monkeypatch.setattr(Trainer, "_step", None)
    assert harden(tmp_path / "searched", keep=1, **flags).trials == hopeless.trials


def test_no_prefix_is_enough_and_then_one_is_taken_as_it_is(harden, command, tmp_path, monkeypatch):
    result = harden(tmp_path / "out", keep=1, train_tokens=600)
    assert (result.private_layers, result.gain_kept, [point.layers for point in result.curve]) == (
        None,
        None,
        [1, 2, 3],
    )
    assert not (tmp_path / "out" / "model").exists()

    monkeypatch.setattr(Trainer, "_step", None)
    done = command(f"{result.command.removeprefix('holdback')} --out out")
    assert (done.code, "no model was written" in " ".join(done.out.split())) == (3, True)
    lower = harden(tmp_path / "out", keep=result.curve[1].gain_kept, train_tokens=600)
    assert (lower.private_layers, lower.gain_kept) == ((0, 1), result.curve[1].gain_kept)
    with pytest.raises(InputError, match="never overwritten"):
        harden(tmp_path / "out", private="0", train_tokens=600)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma4_shared_keys"])
def test_other_layouts_keep_the_bases_names_and_precision(family, harden, tiny_folder, tmp_path):
    base = tiny.save(plain.load(tiny_folder(family)).bfloat16(), tmp_path / "base")
    tuned = tiny.save(taught.teach(plain.load(base).float(), taught.sentences(16), 1e-2), tmp_path / "tuned")

    result = harden(tmp_path / "out", tuned, base=base, private="0", train_tokens=600)

    assert changed_layers(tmp_path / "out" / "model", base) == {0}
    assert json.loads((tmp_path / "out" / "model" / "config.json").read_text())["dtype"] == "bfloat16"
    assert result.curve[0].divergence_closed > result.untrained_curve[0].divergence_closed


def test_an_adapter_within_the_prefix_is_kept_whole_with_no_training(harden, tiny_folder, tmp_path):
    adapted = tiny.save_lora(tiny_folder(), tmp_path / "lora", target_modules=["v_proj"], layers_to_transform=[0])

    result = harden(tmp_path / "out", tmp_path / "lora", base=tiny_folder(), data=(), scoring_rows=3)

    assert (result.private_layers, result.learning_rate, result.measure) == ((0,), None, "divergence")
    assert (result.gain_kept, result.left_behind) == (pytest.approx(1, abs=1e-3), ())
    torch.testing.assert_close(plain.load(tmp_path / "out" / "model")(IDS).logits, adapted(IDS).logits)


def test_too_little_data_is_filled_with_the_models_own_text(harden, trained, tmp_path):
    (few := tmp_path / "few.jsonl").write_text("\n".join(trained.data.read_text().splitlines()[:12]))
    result = harden(tmp_path / "out", data=few, private="0-1")
    assert 900 < result.sampled_tokens < result.training_tokens == 1500
    assert result.curve[0].divergence_closed > result.untrained_curve[1].divergence_closed


def test_training_from_the_base(harden, trained, tmp_path):
    fixed = harden(tmp_path / "fixed", trained.base, from_base=True, private="0")
    assert changed_layers(tmp_path / "fixed" / "model", trained.base) == {0}
    assert fixed.curve[0].loss == pytest.approx(held_out_loss(tmp_path / "fixed" / "model", trained.data), abs=1e-4)
    assert (fixed.gain_kept, fixed.curve[0].loss < fixed.base_loss - 0.1) == (None, True)

    found = harden(tmp_path / "found", trained.base, from_base=True, keep=0.1)
    expected = (fixed.base_loss - fixed.curve[0].loss) / (fixed.base_loss - found.tuned_loss)
    assert (found.private_layers, found.gain_kept) == ((0,), pytest.approx(expected))


def test_added_tokens_never_reach_the_embedding(harden, trained, tmp_path):
    def grow(network):
        network.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=False)

    flags, many = {"private": "0", "train_tokens": 300}, ["<a>", "<b>", "<c>"]
    spare = harden(tmp_path / "1", resaved(trained.victim, tmp_path / "spare", id, many[:1], "<a>"), **flags)
    assert "seldom write them: '<a>'" in spare.left_behind[-1]
    assert len(spare.equality.also_published) == 1

    unused = harden(tmp_path / "2", resaved(trained.victim, tmp_path / "unused", grow, many), **flags)
    assert "dropped: '<a>', '<b>', '<c>'" in unused.left_behind[-1]
    assert len(AutoTokenizer.from_pretrained(tmp_path / "2" / "model")) == len(tiny.byte_tokenizer())
    assert changed_layers(tmp_path / "2" / "model", trained.base) == {0}

    with pytest.raises(InputError, match=r"chat template.* uses '<c>'"):
        harden(tmp_path / "3", resaved(trained.victim, tmp_path / "needed", grow, many, "<c>"), **flags)
    (data := tmp_path / "data.jsonl").write_text("".join(f'{{"text": "<b> row {n}"}}\n' for n in range(20)))
    with pytest.raises(InputError, match="The data uses '<b>'"):
        harden(tmp_path / "4", tmp_path / "unused", data=data, **flags)


def test_a_fine_tune_with_fewer_rows_than_its_base(harden, trained, tmp_path):
    cut = resaved(trained.victim, tmp_path / "cut", lambda network: network.resize_token_embeddings(258))
    result = harden(tmp_path / "out", cut, private="0", train_tokens=300)
    assert result.tuned_loss == pytest.approx(held_out_loss(cut, trained.data), abs=1e-4)
    assert changed_layers(tmp_path / "out" / "model", trained.base) == {0}


def test_a_stopped_run_goes_on_to_the_same_bits(harden, tmp_path, monkeypatch):
    expected, step, taken = harden(tmp_path / "straight", private="0"), Trainer._step, []

    def step_or_stop(trainer, rows):
        taken.append(trainer.done)
        if len(taken) == 5:
            raise KeyboardInterrupt
        step(trainer, rows)

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("holdback.training.trainer.LEAST_SECONDS_BETWEEN", 0)
    monkeypatch.setattr("holdback.training.trainer.MOST_TIME_SHARE", 1e9)
    monkeypatch.setattr(Trainer, "_step", step_or_stop)
    for _ in ("in training", "after the model was written"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(Run, "write_result", stop)
            harden(tmp_path / "stopped", private="0")

    resumed = harden(tmp_path / "stopped", private="0")

    assert taken[4:6] == [4, 4]
    assert (resumed.hardened.fingerprint, resumed.curve) == (expected.hardened.fingerprint, expected.curve)


def test_two_processes_match_one(hardened, tmp_path):
    out, expected = hardened
    torchrun.repeat_sharded(expected, tmp_path / "two")
    result = holdback.load_result(tmp_path / "two")
    assert (result.learning_rate, result.gain_kept) == pytest.approx((expected.learning_rate, expected.gain_kept), 1e-3)
    torch.testing.assert_close(stored(tmp_path / "two" / "model"), stored(out / "model"), atol=1e-3, rtol=0)


def test_benchmarks_are_those_of_the_three_models(harden, trained, sample_data, tmp_path):
    from holdback.decide.lm_eval import Suite

    flags = {"benchmarks": "arc_easy", "benchmark_data": sample_data / "benchmarks", "benchmark_rows": 12}
    (found,) = harden(tmp_path, private="0", train_tokens=300, **flags).benchmarks
    suite = Suite(["arc_easy"], data=sample_data / "benchmarks", rows=12, run_code=False)
    models = (plain.load(folder) for folder in (trained.base, trained.victim, tmp_path / "model"))
    expected = [sum(suite.score(model, tiny.byte_tokenizer())["arc_easy"]["values"]) / 12 for model in models]
    assert ([found.base, found.tuned, found.hardened], found.gain_kept) == (pytest.approx(expected), None)


def test_what_cannot_be_hardened_is_refused(command, trained, tiny_folder, tmp_path):
    shallow = tiny.save(tiny.perturbed(tiny.config_of("llama", num_hidden_layers=2)), tmp_path / "shallow")
    shutil.copytree(trained.base, tmp_path / "taken" / "model")
    shutil.copytree(trained.victim, tmp_path / "own")
    (tmp_path / "own" / "README.md").write_text(f"---\nbase_model: {trained.base}\n---\n")
    shutil.copytree(trained.base, tmp_path / "second")
    (tmp_path / "second" / "README.md").write_text("---\nbase_model: own\n---\n")
    shutil.copytree(trained.base, tmp_path / "untuned")
    (tmp_path / "untuned" / "README.md").write_text(f"---\nbase_model: {trained.base}\n---\n")
    usual = f"{trained.victim} --base {trained.base}"
    for line, message in {
        f"{trained.victim}": "from scratch has none.*`api`",
        f"{trained.base} --base {trained.base}": "cannot be its own base",
        "untuned": "no fine-tune to move",
        f"{trained.victim} --base {shallow}": "has 2 layers, not 4",
        f"{trained.victim} --base {tiny_folder('gpt2')}": "same shape",
        f"{usual} --private 1-2": "--private 0-2",
        f"{usual} --private none": "gives no layer",
        f"{usual} --keep 90": "at most 1",
        f"{usual} --from-base": "nothing to train on",
        f"own --from-base --data {trained.data}": "own is not known to be public",
        "second": "own is not known to be public",
        f"{usual} --out taken": "never overwritten",
        f"{usual} --out {trained.base}": "base's own folder",
    }.items():
        assert_refused(command(f"harden {line} --quiet"), message)
