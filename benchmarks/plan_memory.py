"""Peak memory of `plan` on a random 7B-shaped checkpoint (13 GiB of disk), and with ten times the data."""

import json
import shutil

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.common import PYTHIA_14M, SMOLLM2, WORK, parser, run_measured, step


def write_checkpoint(folder):
    """Llama-2-7B's layers with SmolLM2's vocabulary, which is half as large again. One shard per layer."""
    config = LlamaConfig(vocab_size=49152, dtype=torch.bfloat16)
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config).state_dict()
    homes = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'shell'}.safetensors" for name in outline}
    torch.manual_seed(0)
    for shard in sorted(set(homes.values())):
        tensors = {n: torch.ones(outline[n].shape, dtype=torch.bfloat16) for n in homes if homes[n] == shard}
        save_file({n: t.normal_(0, 0.02) if t.ndim == 2 else t for n, t in tensors.items()}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def plan(model, name, *flags):
    shutil.rmtree(WORK / name, ignore_errors=True)
    seconds, peak, result = run_measured("holdback", "plan", model, "--json", "--out", WORK / name, *flags)
    return {"seconds": seconds, "peak_gib": peak, "tokens": result["tokens_read"], "streamed": result["streamed"]}


def large_model(samples):
    folder = WORK / "random-7b"
    if not (folder / "model.safetensors.index.json").exists():
        write_checkpoint(folder)
    figures = plan(folder, "plan-7b", "--samples", samples, "--max-tokens", 32, "--fit-tokens", 256)
    files = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 2**30
    shutil.rmtree(folder)
    return {**figures, "checkpoint_gib": files, "peak_over_checkpoint": figures["peak_gib"] / files}


def more_data(data):
    flags = [word for source in data for word in ("--data", source)]
    few, many = (plan(PYTHIA_14M, f"plan-{n}-rows", "--samples", n, *flags) for n in (32, 320))
    return {"few": few, "many": many, **{f"{key}_ratio": many[key] / few[key] for key in ("seconds", "peak_gib")}}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--samples", type=int, default=4, help="rows for the 7B model")
    arguments = options.parse_args()
    step("plan-more-data", lambda: more_data(arguments.data))
    step("plan-7b", lambda: large_model(arguments.samples))
