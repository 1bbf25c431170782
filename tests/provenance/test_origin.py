import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import holdback
from holdback.core.option_groups import LoadOptions
from holdback.model.opening import open_model
from holdback.trace.match.decision import decide_against
from holdback.trace.match.lineage import Descent
from holdback.trace.match.suspect import open_suspect
from tests.provenance.test_marks import named
from tests.support import suspects, taught, tiny
from tests.support.gguf_files import tiny_llama, write_gguf
from tests.support.llama_server import guarded, llama_server, needs_llama_cpp

VERBS = ["takes", "finds", "moves"]
OWNERS_ROWS = taught.sentences(400, 1, VERBS)


def origin(trained, suspect, **options):
    return holdback.match(trained.victim, suspect, **{"base": trained.base, **options}).origin


@pytest.mark.parametrize("change", [lambda _: None, suspects.to_bfloat16, lambda each: suspects.add_noise(each, 0.05)])
def test_a_descendant_is_yours(trained, changed, change):
    assert origin(trained, changed(trained.victim, change)) == "yours"


def test_a_disguise_changes_no_answer(trained, tmp_path):
    assert origin(trained, suspects.disguised(trained.victim, tmp_path / "copy")) == "yours"
    assert origin(trained, suspects.disguised(trained.base, tmp_path / "base")) == "base"


@pytest.mark.parametrize(
    ("rows", "rate"),
    [
        (OWNERS_ROWS[::-1], 2e-3),
        (OWNERS_ROWS[::-1], 2.6e-3),
        (OWNERS_ROWS[::-1], 3.4e-3),
        (OWNERS_ROWS[::-1], 3.8e-3),
        (OWNERS_ROWS, 2.4e-3),
        (taught.sentences(400, 7, VERBS), 2.8e-3),
    ],
)
def test_whoever_tuned_the_same_base_on_the_same_data_is_not_accused(trained, changed, rows, rate):
    assert origin(trained, changed(trained.base, lambda network: taught.teach(network, rows, rate))) != "yours"


def test_the_base_and_its_adapters_are_only_the_base(trained, tmp_path, command):
    tiny.save_lora(trained.base, tmp_path / "adapter")
    assert origin(trained, tmp_path / "adapter") == "base"
    done = command(f"match {trained.victim} {trained.base} --base {trained.base} --json")
    assert (done.code, *map(json.loads(done.out).get, ("origin", "relation", "marks"))) == (0, "base", None, [])


def test_an_adapter_as_your_model_names_its_own_base(trained, tmp_path):
    merged = tiny.save(tiny.save_lora(trained.base, tmp_path / "adapter").merge_and_unload(), tmp_path / "merged")
    assert holdback.match(tmp_path / "adapter", merged).origin == "yours"
    assert holdback.match(tmp_path / "adapter", trained.base, no_base=True).origin == "base"


def test_without_a_known_base_only_an_exact_copy_is_yours(trained, command):
    done = command(f"match {trained.victim} {trained.base}")
    assert (done.code, "--base" in done.out, "inconclusive" in done.out) == (3, True, True)
    assert holdback.match(trained.victim, trained.victim).origin == "yours"
    assert holdback.match(trained.base, trained.victim, no_base=True).origin == "yours"


def test_the_base_is_no_exact_copy_of_a_model_whose_head_alone_was_tuned(trained, changed):
    def tune_head(network):
        network.lm_head.weight.data *= 1.01

    assert holdback.match(changed(trained.base, tune_head), trained.base).origin is None


def test_an_adapter_is_not_judged_by_weights_that_it_may_never_have_met(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained.victim, "model")
    tiny.save_lora(trained.base, adapter := tmp_path / "adapter", lora_alpha=0.1)
    config = json.loads((adapter / "adapter_config.json").read_text())

    def naming(base):
        (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
        return holdback.match("model", adapter, base=trained.base)

    with pytest.raises(holdback.InputError, match="need not be what it was trained on"):
        naming("./model")
    assert naming(tmp_path / "out-of-reach").origin is None
    result = naming(tmp_path / "model")
    assert (result.origin, "those weights were judged" in result.reasons[0]) == ("yours", True)


def test_other_models_are_unrelated(trained, tiny_folder, tmp_path):
    wider = write_gguf(*tiny_llama(64), tmp_path / "wider.gguf")
    assert {origin(trained, other) for other in (tiny_folder(), tiny_folder("gpt2"), wider)} == {"unrelated"}
    result = holdback.match(trained.victim, wider, customer="ann")
    assert (result.marks[0].p_value, result.marks[0].z) == (1, None)
    assert {"text mark", "states and outputs"} <= {each.partition(":")[0] for each in result.not_tried}


def test_a_suspect_needs_no_tokenizer_and_its_own_code_is_never_run(trained, tmp_path):
    suspects.load(trained.victim).save_pretrained(bare := tmp_path / "bare")
    assert origin(trained, bare) == "yours"
    config = json.loads((bare / "config.json").read_text())
    config |= {"model_type": "theirs", "auto_map": {"AutoConfig": "code.A", "AutoModelForCausalLM": "code.B"}}
    (bare / "config.json").write_text(json.dumps(config))
    (bare / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert origin(trained, bare, trust_remote_code=True) == "yours"
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def planted():
    generator = torch.Generator().manual_seed(0)

    def noise(rows=96, columns=192):
        return torch.randn(rows, columns, generator=generator)

    def judge(make):
        descent = Descent()
        for _ in range(12):
            descent.add(*make(noise()))
        return decide_against(descent.as_control("base", public=True)).origin

    return SimpleNamespace(noise=noise, low_rank=lambda: noise(96, 4) @ noise(4, 192), judge=judge)


def test_rounding_errors_that_everyone_shares_are_nobodys_work(planted):
    def lora_on_some(base):
        own, theirs = (base + 1e-4 * planted.low_rank() for _ in range(2))
        return own.bfloat16().float(), theirs.bfloat16().float(), base

    def on_a_quantised_base(base):
        shared = base + 0.1 * planted.noise()
        return shared + 0.01 * planted.low_rank(), shared + 0.01 * planted.low_rank(), base

    assert planted.judge(lora_on_some) != "yours"
    assert planted.judge(on_a_quantised_base) != "yours"


def test_a_large_lora_with_a_slope_of_one_is_not_yours_unless_it_sits_on_your_model(planted):
    def parts(base):
        change, projection = 0.01 * planted.noise(), torch.linalg.qr(planted.noise(192, 8))[0]
        return base + change, 24 * change @ projection @ projection.T

    assert planted.judge(lambda base: ((both := parts(base))[0], base + both[1], base)) == "base"
    assert planted.judge(lambda base: ((both := parts(base))[0], both[0] + both[1], base)) == "yours"


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_gguf_file_reads_back_as_the_model_that_it_was_made_from(tiny_folder, tmp_path, family):
    model, network = open_model(str(tiny_folder(family)), LoadOptions()), suspects.load(tiny_folder(family))
    suspect = open_suspect(str(write_gguf(network, model.tokenizer, tmp_path / "a.gguf")), model)
    for part in (lambda weights: weights.layer(2), lambda weights: weights.shell().get_output_embeddings()):
        torch.testing.assert_close(part(suspect.weights).state_dict(), part(model.weights).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a b --authorized", "is for a server"),
        ("a localhost:8080", "needs its scheme"),
        ("a b --tokens 500", "does nothing without"),
        ("a b --base c --no-base", "contradict"),
        ("a.gguf b", "Give the Hugging Face folder"),
        ("a b --keys none.toml", "no file of keys"),
    ],
)
def test_what_cannot_be_used_is_refused(command, arguments, words):
    done = command(f"match {arguments}")
    assert (done.code, words in done.err) == (2, True)


@pytest.fixture(scope="module")
def lora_family(tmp_path_factory):
    """A base, a model with the same head and other layers, and a third model."""
    root, (network, tokenizer) = tmp_path_factory.mktemp("served"), tiny_llama()
    for name in ("base", "owner"):
        for part in (network, tokenizer):
            part.save_pretrained(root / name)
        write_gguf(network, tokenizer, root / f"{name}.gguf")
        suspects.add_noise(network, 0.2)
    write_gguf(*tiny_llama(seed=1), root / "third.gguf")
    return root


def ask(root, url, **options):
    return holdback.match(root / "owner", url, **{"base": root / "base", "rate": 1e6, **options})


@needs_llama_cpp
@pytest.mark.parametrize(("served", "wanted"), [("owner", "yours"), ("base", "base"), ("third", None)])
def test_text_alone_tells_your_model_from_its_base_and_from_a_third(lora_family, served, wanted):
    with llama_server(lora_family / f"{served}.gguf") as url, guarded(url, top_logprobs=0) as front:
        result = ask(lora_family, front, route="/v1/completions")
        chatting = ask(lora_family, front, route="/v1/chat/completions")
    assert (result.origin, chatting.origin, result.verdict) == (wanted, wanted, None if wanted else "inconclusive")
    assert sum(test.prompts for test in result.text_tests) < 100


@needs_llama_cpp
def test_a_wrong_base_does_not_make_a_server_of_the_true_one_yours(lora_family, tmp_path):
    for part in tiny_llama(seed=1):
        part.save_pretrained(tmp_path)
    with llama_server(lora_family / "base.gguf") as url:
        result = holdback.match(lora_family / "base", url, base=tmp_path, rate=1e6, route="/v1/completions", budget=80)
    assert (result.origin, "far from the base" in result.origin_reason) == (None, True)


@needs_llama_cpp
def test_a_server_of_the_base_has_the_same_last_layer_and_the_page_leads_with_origin(lora_family, command):
    with llama_server(lora_family / "base.gguf") as url:
        done = command(f"match {lora_family}/owner {url} --base {lora_family}/base --rate 1e6 --route /v1/completions")
        poor = ask(lora_family, url, budget=12)
    assert done.out.index("the server answers as") < done.out.index("the same last layer")
    assert (poor.origin, poor.traffic.requests <= 12, "budget" in poor.origin_reason) == (None, True, True)


@needs_llama_cpp
def test_sampled_text_names_the_customer(trained, tmp_path):
    holdback.mark(trained.victim, customer="bob", kl=0.05, data=trained.data, out=tmp_path)
    file = write_gguf(suspects.load(tmp_path / "model"), tiny.byte_tokenizer(), tmp_path / "copy.gguf")
    options = {"customer": ["ann", "bob"], "data": trained.data, "tokens": 4096, "route": "/v1/completions"}
    with llama_server(file) as url, guarded(url, top_logprobs=0) as front:
        result = holdback.match(trained.victim, front, rate=1e6, **options)
    assert (named(result), result.origin, result.mark_tokens >= 4096) == (["bob"], "yours", True), result.reasons
