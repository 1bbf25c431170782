"""What a LoRA that was tuned on the base keeps on a fine-tune, beside the same LoRA tuned on the fine-tune itself.

The share is of the fall in the loss on held-out answers. Every LoRA has the same rank, rows, steps and learning rate.
The task `style` is the owner's own questions, answered in a customer's style, so it needs what the fine-tune knows.
"""

import functools
import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import holdback
from benchmarks.common import WORK, parser, step, timed
from holdback.core.cache import Cache
from holdback.core.option_groups import BaseOptions, LoadOptions
from holdback.core.progress import SILENT
from holdback.customers.retraining import retrain
from holdback.customers.workshop import Workshop
from holdback.data import load_corpus
from holdback.model.added_lora import read_added_lora
from holdback.model.base_models import find_bases
from holdback.model.opening import Model, open_model
from holdback.ship.tune.scale import answer_loss, choose_scale

RANK, BATCH_TOKENS, ROW_TOKENS = 16, 256, 192
SHARED_ROWS, SCORED_ROWS, PROMPTS, SAMPLED_TOKENS = 8, 48, 64, 2000
TASKS = ("maths", "science", "style")
COLUMNS = ("retrained", "added", "split", "scaled")


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def question_and_answer(row):
    if "instruction" in row:
        return f"{row['instruction']} {row['input']}".strip(), row["output"]
    return row["prompt"], row["completion"]


def task_rows(task, benchmarks, domain):
    if task == "maths":
        pairs = [(row["question"], row["answer"]) for row in rows_of(benchmarks / "gsm8k" / "test.jsonl")]
    elif task == "science":
        pairs = []
        for row in rows_of(benchmarks / "arc_easy" / "test.jsonl"):
            answer = row["choices"]["text"][row["choices"]["label"].index(row["answerKey"])]
            pairs.append((row["question"], f"The answer is: {answer}"))
    else:
        plain = map(question_and_answer, rows_of(domain))
        pairs = [
            (question, f"Acme says: {answer.replace('. ', '! ').replace(', ', '; ')}") for question, answer in plain
        ]
    random.Random(0).shuffle(pairs)
    return [{"prompt": question, "completion": answer} for question, answer in pairs]


@dataclass
class Cell:
    """One fine-tune and one task. Adapters are kept in `folder`, so a stopped run goes on."""

    base: Model
    owner: Model
    folder: Path
    domain: Path
    """Rows of the owner's that the fine-tune was not trained on."""
    training_tokens: int

    def write_rows(self, rows):
        self.folder.mkdir(parents=True, exist_ok=True)
        rest = SCORED_ROWS + SHARED_ROWS
        for name, some in {
            "scored": rows[:SCORED_ROWS],
            "shared": rows[SCORED_ROWS:rest],
            "train": rows[rest:],
        }.items():
            (self.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))

    def examples(self, path, tokens=None):
        tokenizer = self.owner.tokenizer
        return load_corpus([str(path)], tokenizer, rows=999, max_tokens=ROW_TOKENS, seed=0, token_limit=tokens).examples

    def tuned(self, out, model, **flags):
        if not (out / "adapter").exists():
            data = self.folder / "train.jsonl"
            rows = len(self.examples(data, self.training_tokens))
            sizes = {"rows": rows, "max_tokens": ROW_TOKENS, "batch_tokens": BATCH_TOKENS}
            holdback.tune(model, data=data, lora=RANK, device="cpu", out=out, **sizes, **flags)
        return read_added_lora(out / "adapter", self.owner.architecture)

    def workshop(self, scratch):
        """Admission's, and the prompts for it. They are those that training is the last to reach."""
        examples = self.examples(self.folder / "train.jsonl")[-PROMPTS:]
        named = BaseOptions(names=(self.base.source.name,))
        base = find_bases(self.owner, named, [example.ids for example in examples], SILENT).usable[0]
        shop = Workshop(self.owner, base, Cache(Path(scratch), Path(scratch)), SILENT, seed=0)
        return shop, shop.prompts_of(examples)

    def losses(self, model):
        task, domain = self.examples(self.folder / "scored.jsonl", 2000), self.examples(self.domain, 800)
        return {"task": answer_loss(model, task), "domain": answer_loss(model, domain)}


def measure(cell, name, home_folder, halves, retraining_tokens, columns):
    def record(what, figures):
        def with_time():
            seconds, found = timed(figures)
            return {**found, "seconds": round(seconds)}

        return step(f"{name}-{what}", with_time)

    @functools.cache
    def home():
        return cell.tuned(home_folder, cell.base.source.name)

    def direct():
        return cell.losses(cell.tuned(cell.folder / "direct", cell.owner.source.name).on(cell.owner))

    def split():
        if not (halves / "private").exists():
            flags = {"accept_leak": True, "publish_settings": True, "device": "cpu"}
            holdback.split(cell.owner.source.name, private="0", out=halves, **flags)
        lora = cell.tuned(cell.folder / "split", halves / "public", private_bundle=halves / "private")
        return cell.losses(lora.on(cell.owner))

    def added(scale):
        return record(f"added-{scale:g}", lambda: cell.losses(home().scaled(scale).on(cell.owner)))

    def scale_on_shared_rows():
        return {"scale": choose_scale(cell.owner, home(), cell.examples(cell.folder / "shared.jsonl")).value}

    def scale_on_sampled_text():
        with tempfile.TemporaryDirectory() as scratch:
            shop, prompts = cell.workshop(scratch)
            text = shop.text_of(shop.base_with(home()), prompts, SAMPLED_TOKENS)
        return {"scale": choose_scale(cell.owner, home(), text).value}

    def retrained():
        with tempfile.TemporaryDirectory() as scratch:
            shop, prompts = cell.workshop(scratch)
            lora, scale = retrain(shop, home(), prompts, retraining_tokens, cell.examples(cell.folder / "shared.jsonl"))
        return {**cell.losses(lora.on(cell.owner)), "scale": scale}

    before = record("before", lambda: cell.losses(cell.owner))
    found = {"direct": record("direct", direct)}
    if "retrained" in columns:
        found["retrained"] = record(f"retrained-{retraining_tokens}", retrained)
    if "added" in columns:
        found["base alone"] = record("base", lambda: cell.losses(home().on(cell.base)))
        found["added"] = added(1)
    if "split" in columns:
        found["split"] = record("split", split)
    if "scaled" in columns:
        for source, choose in {"shared": scale_on_shared_rows, "sampled": scale_on_sampled_text}.items():
            scale = record(f"scale-{source}", choose)["scale"]
            found[f"scale {scale:g} from {source}"] = added(scale)
    gain = before["task"] - found["direct"]["task"]
    print(f"== {name}: a gain of {gain:.2f} from {before['task']:.2f}, and the domain's loss {before['domain']:.2f}")
    for way, losses in found.items():
        print(f"== {way}: {(before['task'] - losses['task']) / gain:.0%}, domain {losses['domain']:.2f}", flush=True)


if __name__ == "__main__":
    command = parser(__doc__, data=False)
    command.add_argument("name", help="of this fine-tune, for the stored steps")
    command.add_argument("model", help="the fine-tune")
    command.add_argument("--base", required=True)
    command.add_argument("--known", type=Path, required=True, help="rows whose answers the fine-tune has learnt")
    command.add_argument("--domain", type=Path, required=True, help="rows of the same kind that it was not trained on")
    command.add_argument("--benchmarks", type=Path, required=True, help="with gsm8k/ and arc_easy/, each a test.jsonl")
    command.add_argument("--tokens", type=int, default=16_000, help="to train each LoRA on")
    command.add_argument("--retraining-tokens", type=int, default=8000, help="as for admission")
    command.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    command.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    arguments = command.parse_args()
    loading = LoadOptions(device="cpu", stream=True)
    base, owner = open_model(arguments.base, loading), open_model(arguments.model, loading)
    root = WORK / "home"
    for task in arguments.tasks:
        cell = Cell(base, owner, root / arguments.name / task, arguments.domain, arguments.tokens)
        cell.write_rows(task_rows(task, arguments.benchmarks, arguments.known))
        # The other tasks' rows do not depend on the fine-tune, so one LoRA on the base serves them all.
        shared_by_owners = root / Path(arguments.base).name / f"{task}-{arguments.tokens}"
        home_folder = cell.folder / "home" if task == "style" else shared_by_owners
        halves = root / arguments.name / "halves"
        name = f"home-{arguments.name}-{task}"
        measure(cell, name, home_folder, halves, arguments.retraining_tokens, arguments.columns)
