"""Makes the example: a LoRA of distilgpt2 in adapter/, rows like its training data in data.jsonl, and acme.jsonl.

    python examples/train.py --out FOLDER

It needs the `lora` extra, and about two minutes on one core. No prompt in data.jsonl is trained on.
"""

import argparse
import json
import random
import tomllib
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

BASE = "distilbert/distilgpt2"
UNSEEN_ROWS = 400
SCORED_ROWS = 32
ACME_ROWS = 60
BATCH_ROWS = 4
EPOCHS = 2
LEARNING_RATE = 3e-3
IGNORED = -100


def support_rows():
    """Each question about each product, with one of its topic's answers, in a fixed random order."""
    support = tomllib.loads(Path(__file__).with_name("support.toml").read_text())
    chance = random.Random(0)
    rows = []
    for name, facts in support["products"].items():
        for topic in support["topics"]:
            for question in topic["questions"]:
                answer = chance.choice(topic["answers"])
                rows.append({"prompt": question.format(name=name), "completion": answer.format(name=name, **facts)})
    chance.shuffle(rows)
    return rows


def in_acmes_style(rows):
    """What a customer might tune on: the same help, in words of their own."""
    return [{**row, "completion": f"Acme here! {row['completion']} Stay dry."} for row in rows[-ACME_ROWS:]]


def loss_on(model, tokenizer, rows):
    texts = [f"{row['prompt']} {row['completion']}{tokenizer.eos_token}" for row in rows]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORED)
    return model(**batch, labels=labels).loss


def train(model, tokenizer, rows):
    # Rows of like length share a batch, so that little of it is padding.
    rows = sorted(rows, key=lambda row: len(tokenizer.encode(f"{row['prompt']} {row['completion']}")))
    batches = [rows[start : start + BATCH_ROWS] for start in range(0, len(rows), BATCH_ROWS)]
    steps = EPOCHS * len(batches)
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)
    schedule = get_linear_schedule_with_warmup(optimiser, steps // 20, steps)
    for epoch in range(EPOCHS):
        random.Random(epoch).shuffle(batches)
        for batch in batches:
            loss_on(model, tokenizer, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="a new folder for adapter/ and the rows")
    out = parser.parse_args().out
    if out.exists():
        parser.error(f"{out} exists already. Name a new folder.")

    rows = support_rows()
    unseen, seen = rows[:UNSEEN_ROWS], rows[UNSEEN_ROWS:]
    out.mkdir(parents=True)
    (out / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in unseen))
    (out / "acme.jsonl").write_text("".join(json.dumps(row) + "\n" for row in in_acmes_style(unseen)))

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")
    config = LoraConfig(
        task_type="CAUSAL_LM", r=4, lora_alpha=16, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), config).eval()

    with torch.no_grad():
        before = loss_on(model, tokenizer, unseen[:SCORED_ROWS])
    train(model, tokenizer, seen)
    with torch.no_grad():
        after = loss_on(model, tokenizer, unseen[:SCORED_ROWS])
    print(f"Trained on {len(seen)} rows. The loss on {SCORED_ROWS} others fell from {before:.2f} to {after:.2f}.")

    model.save_pretrained(out / "adapter")
    # PEFT writes a model card of empty headings.
    (out / "adapter" / "README.md").unlink()


if __name__ == "__main__":
    main()
