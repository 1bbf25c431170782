"""The trainer's speed, beside a plain transformers loop, TRL's `SFTTrainer` and the machine's rate of matrix products.

`--data` is a file of instructions. TRL is measured if it is installed.
"""

import importlib.util
import random
import tempfile
import time

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks.common import parser, run_part, step
from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.data import load_corpus
from holdback.model.adapters import Lora
from holdback.model.devices import choose_device, has_native_bfloat16, matmul
from holdback.model.opening import open_model
from holdback.model.stitching import StitchedModel
from holdback.training.objectives import NextTokenLoss
from holdback.training.schedule import Schedule, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import Trainer

DISTILGPT2 = "distilbert/distilgpt2"
RANK = 16
RATE = 1e-4
IGNORED = -100


def seconds_of(job, device):
    """Processor seconds on a CPU, and seconds by the clock on a GPU."""
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    began = clock()
    job()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return clock() - began


def matrix_rate(device, dtype):
    """FLOPs a second of a large product: the best of several tries, by PyTorch's route and by holdback's."""
    side = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    routes = [lambda: matrix @ matrix.T, lambda: matmul(matrix, matrix)]
    return 2 * side**3 / min(seconds_of(route, device) for route in routes * 5)


class Race:
    """Each contestant trains on every token of the same rows once, after a step to warm up."""

    def __init__(self, given):
        self.name, self.lora, self.batch_tokens = given.model, given.lora, given.batch_tokens
        self.device = choose_device(given.device)
        self.bfloat16 = has_native_bfloat16(self.device)
        self.model = open_model(given.model, LoadOptions(device=given.device, dtype="float32"))
        corpus = load_corpus(given.data, self.model.tokenizer, rows=given.rows, max_tokens=256, seed=0)
        self.rows = [list(example.ids) for example in corpus.examples]
        self.tokens = sum(map(len, self.rows))
        # So that a peer's step has as many real tokens as holdback's.
        self.batch_rows = max(1, round(self.batch_tokens * len(self.rows) / self.tokens))

    def flops_per_token(self):
        """Two for each weight in the forward pass, two for its input's gradient and, if it trains, two for its own."""
        architecture = self.model.architecture
        weights = sum(architecture.layer_parameters) + architecture.vocabulary_size * architecture.width
        return (4 if self.lora else 6) * weights

    def holdback(self):
        hardware = Hardware(ProcessGroup(self.device), bfloat16=self.bfloat16, micro_batch_tokens=self.batch_tokens)
        whole = StitchedModel.whole(self.model.weights)
        layers = range(len(whole.layers))
        if self.lora:
            trainee = Trainee.of(whole, layers, hardware, Lora(layers, RANK))
        else:
            trainee = Trainee.of(whole, None, hardware)
        steps = steps_by_tokens(self.rows, range(len(self.rows)), self.batch_tokens, "0")
        objective = NextTokenLoss(self.rows, [0] * len(self.rows))
        trainer = Trainer(trainee, objective, [steps[0], *steps], Schedule(RATE))
        trainer.run_to(1)
        return seconds_of(lambda: trainer.run_to(len(steps) + 1), self.device)

    def network(self):
        network = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32).to(self.device)
        for module in network.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        if not self.lora:
            return network
        import peft

        return peft.get_peft_model(network, peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM"))

    def plain(self):
        network = self.network()
        parameters = [each for each in network.parameters() if each.requires_grad]
        optimiser = torch.optim.AdamW(parameters, RATE, fused=True)
        rows = [torch.tensor(row) for row in random.Random(0).sample(self.rows, len(self.rows))]
        batches = [rows[first : first + self.batch_rows] for first in range(0, len(rows), self.batch_rows)]

        def train(some):
            for batch in some:
                labels = pad_sequence(batch, batch_first=True, padding_value=IGNORED).to(self.device)
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
                    loss = network(input_ids=labels.clamp(min=0), labels=labels).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                optimiser.step()
                optimiser.zero_grad()

        train([rows[:1]])
        return seconds_of(lambda: train(batches), self.device)

    def trl(self):
        """At its defaults, but with no gradient checkpointing, which would slow it."""
        import datasets
        import trl

        network = self.network()
        self.model.tokenizer.pad_token = self.model.tokenizer.eos_token

        def trainer_of(rows, folder):
            config = trl.SFTConfig(
                folder,
                per_device_train_batch_size=self.batch_rows,
                num_train_epochs=1,
                learning_rate=RATE,
                bf16=self.bfloat16,
                use_cpu=self.device.type == "cpu",
                gradient_checkpointing=False,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            data = datasets.Dataset.from_dict({"input_ids": rows})
            return trl.SFTTrainer(network, config, train_dataset=data, processing_class=self.model.tokenizer)

        with tempfile.TemporaryDirectory() as folder:
            trainer_of(self.rows[:1], folder).train()
            return seconds_of(trainer_of(self.rows, folder).train, self.device)

    def run(self, peers):
        rate = matrix_rate(self.device, torch.bfloat16 if self.bfloat16 else torch.float32)
        figures = {"bfloat16": self.bfloat16, "tokens": self.tokens, "matrix_gflops": rate / 1e9}
        for name in ("holdback", *peers):
            speed = self.tokens / getattr(self, name)()
            figures[name] = {"tokens_a_second": speed, "of_matrix_rate": speed * self.flops_per_token() / rate}
        return figures


def speed():
    """Real tokens a second, and the share of the matrix rate that their products with the weights come to."""
    command = parser(speed.__doc__)
    command.add_argument("--model", default=DISTILGPT2)
    command.add_argument("--device", default="cpu")
    command.add_argument("--lora", action="store_true", help=f"train a LoRA of rank {RANK}, and not the whole model")
    command.add_argument("--rows", type=int, default=60)
    command.add_argument("--batch-tokens", type=int, default=512, help="512 for the attacks, and 2048 for tune")
    given = command.parse_args()
    peers = ["plain", "trl"] if importlib.util.find_spec("trl") else ["plain"]
    name = f"training/speed-{given.model}-{given.device}-{'lora' if given.lora else 'whole'}-{given.batch_tokens}"
    step(name, lambda: Race(given).run(peers))


if __name__ == "__main__":
    run_part(__doc__, speed)
