import json

import numpy as np
import pytest
import torch
import transformers

import holdback
from holdback.auditing.served import open_served
from holdback.core.option_groups import LoadOptions
from holdback.core.progress import SILENT
from holdback.trace.match.relation import place
from tests.support.gguf_files import quantise, saved_both_ways, tiny_llama, write_gguf
from tests.support.llama_server import guarded, llama_server, needs_llama_cpp
from tests.support.standins.engine import Engine
from tests.support.standins.hosting import hosted
from tests.support.standins.servers import Compatible

WIDTH = 32
FAST = {"rate": 1e6, "route": "/v1/completions"}
WHOLE = {"cap": 10**6}


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    return saved_both_ways(tmp_path_factory.mktemp("match"), WIDTH)


def opened(name):
    return open_served(str(name), LoadOptions(), SILENT)[0]


def match(mine, layer, settings=WHOLE, radius=1.0, **options):
    """Against a stand-in that serves `layer`."""
    engine = Engine(WIDTH, len(layer))
    engine.layer, engine.radius = layer, radius
    with hosted(Compatible(engine, gives_ids=True, **settings)) as url:
        return holdback.match(mine.file, url, **FAST, **options)


@pytest.mark.parametrize(("change", "relation"), [(0, "same"), (0.01, "related"), (0.2, "different"), (9, "different")])
def test_the_distance_is_the_relative_change_of_the_layer(mine, change, relation):
    noise = np.random.default_rng(0).standard_normal(mine.layer.shape) * mine.layer.std()
    result = match(mine, mine.layer + change * noise)
    assert (result.relation, result.margin > 1.5) == (relation, True)
    assert result.comparison.distance == pytest.approx(change / np.hypot(1, change), rel=0.2, abs=1e-6)


def test_the_same_subspace_off_the_ellipsoid_is_only_related(mine):
    result = match(mine, mine.layer, radius=1.2)
    assert (result.relation, result.comparison.on_ellipsoid) == ("related", False)
    assert result.comparison.radius == pytest.approx(1.2)


@pytest.mark.parametrize(
    ("settings", "channel"),
    [
        ({"cap": 100}, "top_k"),
        ({"bias": "applied", "values": "processed"}, "top_k_bias"),
        ({"bias": "applied"}, "bias_only"),
        ({**WHOLE, "number": lambda value: round(value, 2)}, "top_k"),
    ],
)
def test_any_open_channel_will_do(mine, settings, channel):
    result = match(mine, mine.layer, settings, budget=1200)
    assert (result.relation, result.comparison.channel) == ("same", channel)
    assert result.traffic.requests <= 1200


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        ({}, {}, "no chosen token's log-probability"),
        ({"cap": 40}, {}, "No prompt gave values for 48"),
        ({**WHOLE, "number": lambda value: float(round(value))}, {}, "too coarse"),
        ({"bias": "applied"}, {"budget": 300}, "Raise --budget"),
    ],
)
def test_without_good_vectors_there_is_no_answer(mine, settings, options, words):
    result = match(mine, mine.layer, settings, **options)
    assert (result.relation, result.margin) == (None, None)
    assert words in result.reasons[0]


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi", "cohere"])
def test_a_models_own_outputs_lie_on_its_ellipsoid(tiny_folder, family):
    """These have LayerNorm with a bias, a soft cap, a head bias and a logit scale."""
    network = transformers.AutoModelForCausalLM.from_pretrained(folder := tiny_folder(family))
    with torch.no_grad():
        vectors = network(torch.arange(20, 26)[None]).logits[0].double().log_softmax(-1).numpy()
    placements = list(place(opened(folder), range(vectors.shape[1]), vectors))
    assert [each.distance for each in placements] == [pytest.approx(0, abs=1e-4)] * 6
    assert [each.radius for each in placements] == [pytest.approx(1, abs=5e-3)] * 6


def test_a_gguf_file_reads_as_its_checkpoint(mine):
    file, checkpoint = opened(mine.file), opened(mine.checkpoint)
    assert (file.width, file.size, file.norm, file.tokens) == (WIDTH, 934, "rms", checkpoint.tokens)
    assert sorted(file.tokens[2:258]) == [bytes([byte]) for byte in range(256)]
    for layer in (file, checkpoint):
        assert np.allclose(layer.rows([900, 3]) * layer.gain, mine.layer[[900, 3]], atol=1e-4)


@pytest.mark.parametrize("kept", [0, 3, 30, 5000, -5000])
def test_a_cut_gguf_file_is_refused(mine, tmp_path, kept):
    (path := tmp_path / "cut.gguf").write_bytes(mine.file.read_bytes()[:kept])
    with pytest.raises(holdback.InputError, match="cannot be read"):
        opened(path)


@needs_llama_cpp
def test_llama_cpp_serving_the_model_its_q8_copy_and_another(mine, command, tmp_path):
    with llama_server(mine.file) as url, guarded(url) as shut:
        same = command(f"match {mine.checkpoint} {url}/v1 --rate 1e6 --json")
        unknown = command(f"match {mine.file} {shut} --rate 1e6 --route /v1/completions")
        other = holdback.match(write_gguf(*tiny_llama(WIDTH, seed=1), tmp_path / "other.gguf"), url, **FAST)
    with llama_server(copy := quantise(mine.file, "Q8_0")) as url:
        relations = [holdback.match(model, url, **FAST).relation for model in (mine.file, copy)]
    assert (same.code, json.loads(same.out)["relation"]) == (0, "same")
    assert (unknown.code, "inconclusive" in unknown.out) == (3, True)
    assert [*relations, other.relation] == ["related", "same", "different"]
