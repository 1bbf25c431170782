"""SmolLM2-135M through a split on loopback, beside the whole model: speed, 32 clients at once, and memory.

The server is the real command in a process of its own, with a key and a quota.
"""

import concurrent.futures
import secrets
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import holdback
from benchmarks.common import SMOLLM2, parser, step
from benchmarks.deploy_timing import Clock, compare
from tests.guard.servers import commanded

KEY = secrets.token_hex(16)
TEXT = "A lighthouse keeper on a small island wrote down the weather every morning for forty years, and when"


def generate(network, ids, tokens):
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    mask = torch.ones_like(ids)
    output = network.generate(ids, attention_mask=mask, **lengths, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits)


def speed(whole, split, server, ids, rounds):
    tokens, ways = 24, {"whole": Clock(psutil.Process()), "split": Clock(psutil.Process(), server)}
    difference = (generate(split, ids, tokens) - generate(whole, ids, tokens)).abs().max().item()
    for _ in range(rounds):
        for name, network in (("whole", whole), ("split", split)):
            with ways[name].running():
                generate(network, ids, tokens)
    rates = {f"{name}_tokens_per_second": tokens / statistics.median(way.processor) for name, way in ways.items()}
    return {**rates, **compare(ways["split"], ways["whole"]), "logit_difference": difference}


def crowd(whole, split, server, ids, rounds):
    """Each client has its own prompt. The server's memory is read after every round."""
    prompts = [ids[:, client % 4 : client % 4 + 2 + client // 4] for client in range(32)]
    expected = [generate(whole, prompt, 3) for prompt in prompts]
    memory, difference, wrong, started = [], 0.0, 0, time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        for _ in range(rounds):
            for found, wanted in zip(
                pool.map(lambda prompt: generate(split, prompt, 3), prompts), expected, strict=True
            ):
                difference = max(difference, (found - wanted).abs().max().item())
                wrong += not torch.equal(found.argmax(-1), wanted.argmax(-1))
            memory.append(round(server.memory_info().rss / 2**20, 1))
    figures = {"answers": 32 * rounds, "wrong": wrong, "logit_difference": difference, "server_mib": memory}
    return {**figures, "seconds": time.monotonic() - started}


if __name__ == "__main__":
    command = parser(__doc__, data=False)
    command.add_argument("--private", default="0")
    command.add_argument("--rounds", type=int, default=5)
    arguments = command.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        holdback.split(SMOLLM2, private=arguments.private, accept_leak=True, device="cpu", out=home)
        (home / "keys.toml").write_text(f'[benchmark]\nkey = "{KEY}"\nquota = 1_000_000_000\n')
        flags = ["--accept-leak", "--keys", home / "keys.toml", "--device", "cpu", "--port", 0]
        with commanded("serve", home / "private", *flags) as process:
            whole = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
            split = holdback.load(home / "public", process.url, api_key=KEY, device="cpu")
            ids = AutoTokenizer.from_pretrained(home / "public")(TEXT, return_tensors="pt").input_ids
            given = (whole, split, psutil.Process(process.pid), ids, arguments.rounds)
            step(f"serve-speed-{arguments.private}", lambda: speed(*given))
            step(f"serve-crowd-{arguments.private}", lambda: crowd(*given))
