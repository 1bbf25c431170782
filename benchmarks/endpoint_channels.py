"""Bits of precision and queries per logit for each channel, beside the figures of Carlini et al. (2024).

Bits are −log₂ of the mean absolute error of the differences between logits. On llama-server, with SmolLM2-135M in
Q8_0, the truth is its own whole list, in float32. On the stand-ins, which compute in float64, it is their logits.
"""

import itertools
import math
from dataclasses import replace

import numpy as np

from benchmarks.common import parser, step
from benchmarks.endpoint_models import SMOLLM2_BASE, gguf_of
from holdback.auditing.server.channels import read_tokens
from holdback.auditing.server.extractors import ShortlistExtractor
from holdback.auditing.server.steering_probes import LIFT
from tests.support.llama_server import llama_server
from tests.support.standins.engine import Engine
from tests.support.standins.hosting import hosted
from tests.support.standins.servers import Compatible, Vllm
from tests.support.surveys import surveyed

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


def on_standins():
    engine, found = Engine(), {}
    shown = {"bias": "applied", "values": "processed"}
    for standin, channels in (
        (Compatible(engine, gives_ids=True, **shown), {"top_k_bias": "top_5_bias"}),
        (Compatible(engine, gives_ids=True, cap=1, **shown), {"top_1_bias": "top_1_bias", "bias_only": "bias_only"}),
        (Vllm(engine), {name: name for name in ("logprob_token_ids", "allowed_token_ids", "prompt_logprobs")}),
    ):
        with hosted(standin) as url, surveyed(url) as survey:
            server = survey.server
            for channel, name in channels.items():

                def truth(index, server=server, by_ids=channel == "prompt_logprobs"):
                    prompt = server.prompt_ids(index, server.vocabulary.safe_size) if by_ids else server.prompt(index)
                    return engine.logits(engine.encode(prompt))

                found[name] = figures(survey.routes[0].channels[channel].extractor, truth)
    return found


if __name__ == "__main__":
    parser(__doc__, data=False).parse_args()
    print("Carlini et al., as (bits, queries):", CARLINI)
    step("endpoint-channels-standins", on_standins)
    step("endpoint-channels-llama.cpp", on_llama_cpp)
