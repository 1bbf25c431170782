"""`audit` and `match` of a server: the width, each channel's precision, related models, and servers' fields."""

import ast
import itertools
import math
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import holdback
from benchmarks.common import SMOLLM2, parser, run_part, step
from benchmarks.endpoint_models import SMOLLM2_BASE, UNLIMITED, gguf_of
from holdback.auditing.server.channels import read_tokens
from holdback.auditing.server.extractors import ShortlistExtractor
from holdback.auditing.server.steering_probes import LIFT
from holdback.auditing.server.surface_probes import spelled_fields
from holdback.dialects.openai import CHAT, COMPLETIONS
from holdback.dialects.sglang import Sglang
from holdback.dialects.transport import parse_address
from holdback.dialects.vllm import Vllm
from tests.support.llama_server import llama_server
from tests.support.surveys import surveyed


def measured_width(kind):
    path = gguf_of(SMOLLM2_BASE, kind)
    with llama_server(path) as url:
        result = holdback.audit(url, weights=path, rate=UNLIMITED)
    measured = result.server_findings.measurement
    return {
        "hidden_size": result.hidden_size,
        "linear_error": result.linear_error,
        "channel": measured.channel,
        "table_requests": measured.cost.requests,
        "requests": result.server_findings.traffic.requests,
    }


def width():
    """The requests in which the audit finds the width of SmolLM2-135M on llama-server."""
    arguments = parser(width.__doc__, data=False)
    arguments.add_argument("kinds", nargs="*", default=["Q8_0"])
    for kind in arguments.parse_args().kinds:
        step(f"endpoint-width-{kind}", lambda kind=kind: measured_width(kind))


CARLINI = {"top_5_bias": (23.0, 0.25), "top_1_bias": (6.1, 1.0), "bias_only": (7.2, 10.0)}
PROMPTS, TOKENS = 3, 32


def figures(extractor, truth):
    transport = extractor.caller.server.client.transport
    tokens = list(itertools.islice(extractor.columns(), max(TOKENS, extractor.batch)))
    before, errors = transport.spent, []
    rows = [read_tokens(extractor, index, tokens) for index in range(PROMPTS)]
    queries = transport.spent - before
    for index, row in enumerate(rows):
        misses = np.array([value - truth(index)[token] for token, value in row.items()])
        errors += list(np.abs(misses - np.median(misses)))
    error = np.mean(errors)
    return {"bits": -math.log2(error) if error else "exact", "queries": queries / len(errors), "logits": len(errors)}


def on_llama_cpp():
    with llama_server(gguf_of(SMOLLM2_BASE, "Q8_0")) as url, surveyed(url) as survey:
        (route,) = survey.routes
        extractors = {
            name: channel.extractor
            for name, channel in route.channels.items()
            if channel.extractor and not channel.top_k
        }
        extractors["top_5_bias"] = ShortlistExtractor(
            replace(route.lists["post_sampling_probs"], asked=5), route.caller.spelling.biasing(LIFT)
        )
        extractors["top_5_bias"].batch = 4
        # Its value stands after an opening quote, where the whole list is not known.
        del extractors["response_format"]
        whole = [
            route.channels["top_k"].extractor.read(index, range(survey.server.vocabulary.size)) for index in range(3)
        ]
        return {name: figures(extractor, whole.__getitem__) for name, extractor in extractors.items()}


def channels():
    """Bits of precision and queries per logit for each channel, beside the figures of Carlini et al. (2024).

    Bits are −log₂ of the mean absolute error of the differences between logits. On llama-server, with SmolLM2-135M in
    Q8_0, the truth is its own whole list, in float32.
    """
    parser(channels.__doc__, data=False).parse_args()
    print("Carlini et al., as (bits, queries):", CARLINI)
    step("endpoint-channels-llama.cpp", on_llama_cpp)


SERVED = [(SMOLLM2_BASE, "F32"), (SMOLLM2_BASE, "Q8_0"), (SMOLLM2_BASE, "Q4_K_M"), (SMOLLM2, "F32"), (SMOLLM2, "Q8_0")]


def relation_of(name, kind):
    with llama_server(gguf_of(name, kind)) as url:
        result = holdback.match(SMOLLM2_BASE, url, rate=UNLIMITED)
    found = result.comparison
    distances = [each.distance for each in found.placements]
    return {
        "relation": result.relation,
        "margin": result.margin,
        "distance": found.distance,
        "range": [min(distances), max(distances)],
        "radius": found.radius,
        "requests": result.traffic.requests,
    }


def relatives():
    """`match` of SmolLM2-135M against llama-server running itself, its quantised copies and its Instruct version."""
    parser(relatives.__doc__, data=False).parse_args()
    for name, kind in SERVED:
        step(f"match-{name}-{kind}", lambda name=name, kind=kind: relation_of(name, kind))


ADDRESS = parse_address("http://127.0.0.1", authorized=False)
REQUEST_MODELS = {
    Vllm: ("CompletionRequest", "ChatCompletionRequest", "GenerativeScoringRequest"),
    Sglang: ("CompletionRequest", "ChatCompletionRequest", "GenerateReqInput", "SamplingParams", "ScoringRequest"),
}


def compare(dialect, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = (
            name for name in archive.namelist() if re.search(r"(entrypoints/|io_struct|sampling_params).*py$", name)
        )
        sources = [archive.read(name).decode() for name in names if "multimodal_gen" not in name]
    classes = (node for source in sources if "class " in source for node in ast.parse(source).body)
    models = (node for node in classes if isinstance(node, ast.ClassDef) and node.name in REQUEST_MODELS[type(dialect)])
    known = {line.target.id for model in models for line in model.body if isinstance(line, ast.AnnAssign)}
    routes = dialect.routes(ADDRESS)
    spellings = [replace(each, probes=each.probes + dialect.extras) for each in (COMPLETIONS, CHAT)]
    spellings += [each for route in routes for each in route.spellings]
    sent = {name for each in spellings for name in spelled_fields(each)}
    sent |= {name for route in dialect.side_routes if route.channel == "scores" for name in route.body}
    paths = {route.path for route in (*routes, *dialect.side_routes)}
    print(f"{wheel.name}: {len(paths)} routes and {len(sent)} fields")
    print("  routes that it lacks:", sorted(path for path in paths if not any(f'"{path}"' in s for s in sources)))
    print("  fields that it lacks:", sorted(sent - known))


def contracts():
    """The audit's routes and fields for vLLM and SGLang, against the request models in their wheels.

    Nothing in them is run. First: pip download --no-deps --only-binary :all: vllm sglang --dest FOLDER
    """
    command = parser(contracts.__doc__, data=False)
    command.add_argument("folder", type=Path)
    folder = command.parse_args().folder
    for dialect in (Vllm(), Sglang()):
        compare(dialect, next(folder.glob(f"{dialect.name.lower()}-*.whl")))


if __name__ == "__main__":
    run_part(__doc__, width, channels, relatives, contracts)
