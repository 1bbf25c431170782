"""Real fine-tunes for the other benchmarks to measure on. Each is made once, and kept outside the repository.

The data is a JSONL file of instructions, such as Alpaca. Each fine-tune's folder holds `model/` (a whole model, or a
PEFT adapter with `merged/` beside it), `seen.jsonl` (the rows that it was tuned on) and `unseen.jsonl` (the others).
The small Llama that some start from is trained here too, on the plain text files given with `--text`.
"""

import json
import os
import random
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.common import PYTHIA_14M, parser
from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.data import load_corpus
from holdback.model.devices import has_native_bfloat16
from holdback.model.opening import open_model
from holdback.training.objectives import NextTokenLoss
from holdback.training.schedule import Schedule, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import Trainer, mean_loss

CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "holdback-finetunes"
ROW_TOKENS = 256
CPU = torch.device("cpu")
SMALL_LLAMA = CACHE / "small-llama"
SMALL_LLAMA_TOKENS = 500_000
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)


@dataclass(frozen=True)
class Tuning:
    base: str
    rows: int
    learning_rate: float
    batch_tokens: int = 512
    lora: int | None = None
    bfloat16: bool = False


TUNINGS = {
    "pythia-14m-full": Tuning(PYTHIA_14M, 400, 5e-5),
    "pythia-14m-lora": Tuning(PYTHIA_14M, 400, 1e-3, lora=16),
    "smollm2-135m-full": Tuning("HuggingFaceTB/SmolLM2-135M", 130, 1e-4, bfloat16=True),
    "small-light": Tuning(str(SMALL_LLAMA), 200, 5e-4),
    "small-heavy": Tuning(str(SMALL_LLAMA), 2000, 1.5e-3),
    "distilgpt2-full": Tuning("distilbert/distilgpt2", 250, 2e-4),
}


def make_small_llama(texts):
    """A base of 1.6M parameters, with its own tokenizer of 2,048 tokens."""
    pairs = ByteLevelBPETokenizer()
    pairs.train(texts, vocab_size=2048, special_tokens=["<pad>", "<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pairs._tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=CHAT_TEMPLATE
    )
    ids = [token for path in texts for token in pairs.encode(" ".join(Path(path).read_text().split())).ids]
    rows = [ids[start : start + 128] for start in range(0, len(ids) - 128, 128)]
    rows = random.Random(0).sample(rows, min(len(rows), SMALL_LLAMA_TOKENS // 128))
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=2,
        max_position_embeddings=512,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    network = LlamaForCausalLM(config)
    partial = SMALL_LLAMA.with_suffix(".partial")
    network.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    architecture = open_model(str(partial), LoadOptions(device="cpu")).architecture
    trainee = Trainee(architecture, network, Hardware(ProcessGroup(CPU)))
    steps = steps_by_tokens(rows, range(len(rows)), 512, "0")
    Trainer(trainee, NextTokenLoss(rows, [0] * len(rows)), steps, Schedule(2e-3)).run_to(len(steps))
    network.save_pretrained(partial)
    partial.rename(SMALL_LLAMA)


def finetune(name, data):
    """The folder of the fine-tune of this name in `TUNINGS`."""
    folder = CACHE / f"{name}-{Path(data).stem}"
    if not folder.exists():
        if TUNINGS[name].base == str(SMALL_LLAMA) and not SMALL_LLAMA.exists():
            sys.exit(f"Make its base first: python -m benchmarks.finetunes {name} --data {data} --text FILE")
        shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
        partial.mkdir(parents=True)
        _make(TUNINGS[name], Path(data), partial)
        partial.rename(folder)
    return folder


def _make(tuning, data, folder):
    lines = data.read_text().splitlines(keepends=True)
    random.Random(0).shuffle(lines)
    (folder / "seen.jsonl").write_text("".join(lines[: tuning.rows]))
    (folder / "unseen.jsonl").write_text("".join(lines[tuning.rows :]))
    base = open_model(tuning.base, LoadOptions(device="cpu"))

    def every_token(name, count):
        corpus = load_corpus([folder / name], base.tokenizer, rows=count, max_tokens=ROW_TOKENS, seed=0)
        return NextTokenLoss([example.ids for example in corpus.examples], [0] * len(corpus.examples))

    seen, unseen = every_token("seen.jsonl", tuning.rows), every_token("unseen.jsonl", 16)
    tuned = network = AutoModelForCausalLM.from_pretrained(tuning.base, dtype=torch.float32)
    if tuning.lora:
        import peft

        torch.manual_seed(0)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=tuning.lora, lora_alpha=2 * tuning.lora, target_modules="all-linear"
        )
        tuned = peft.get_peft_model(network, config)
    hardware = Hardware(ProcessGroup(CPU), bfloat16=tuning.bfloat16 and has_native_bfloat16(CPU))
    trainee = Trainee(base.architecture, network, hardware)
    steps = steps_by_tokens(seen.rows, range(len(seen.rows)), tuning.batch_tokens, "0")
    before = mean_loss(trainee, unseen, range(len(unseen.rows)))
    Trainer(trainee, seen, steps, Schedule(tuning.learning_rate)).run_to(len(steps))
    after = mean_loss(trainee, unseen, range(len(unseen.rows)))

    tuned.save_pretrained(whole := folder / "model")
    if tuning.lora:
        tuned.merge_and_unload().save_pretrained(whole := folder / "merged")
    base.tokenizer.save_pretrained(whole)
    (whole / "README.md").write_text(f"---\nbase_model: {tuning.base}\n---\n")
    figures = {"base": tuning.base, "tokens": sum(map(len, seen.rows)), "loss_before": before, "loss_after": after}
    (folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("names", nargs="*", default=list(TUNINGS), help=", ".join(TUNINGS))
    command.add_argument("--text", action="append", default=[], help="a text file to train the small Llama on")
    arguments = command.parse_args()
    if arguments.text and not SMALL_LLAMA.exists():
        make_small_llama(arguments.text)
    for name in arguments.names:
        made = finetune(name, arguments.data[0])
        print(made, (made / "figures.json").read_text(), flush=True)
