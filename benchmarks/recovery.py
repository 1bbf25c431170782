"""The time to a given recovery, the search for a learning rate included, beside a plain transformers loop.

Both get twice as many tokens until they reach the recovery, and only that last run is timed. The plain loop trains
with AdamW at each of three rates, and is credited with the best. `--data` is a file of instructions.
"""

import copy
import functools
import tempfile
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import get_linear_schedule_with_warmup

from benchmarks.common import parser, run_part, step, timed
from benchmarks.distil import Case
from benchmarks.finetunes import ROW_TOKENS, TUNINGS, finetune
from holdback.core.cache import Cache
from holdback.core.option_groups import LoadOptions
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import SILENT
from holdback.data import load_corpus
from holdback.decide.distillation.answers import Answer, AnswerSource, Prompts
from holdback.decide.distillation.measures import ExactDivergence
from holdback.decide.distillation.result import Recipe
from holdback.decide.distillation.search import Search, Tutor
from holdback.decide.plan.boundary_fit import fit_private_layers
from holdback.model.decoding import AnswerRequest
from holdback.model.opening import open_model
from holdback.model.stitching import StitchedModel, assemble
from holdback.model.weights import RandomInit
from holdback.training.queries import prompt_of, within
from holdback.training.trainee import Hardware
from tests.support import plain_student

SCORING_ROWS = 12
BOUNDARY_PASSES = 2
RATES = (3e-4, 1e-3, 3e-3)
"""The plain loop's on answers. holdback's search starts from the middle one."""


def temporary_cache(folder):
    return Cache(Path(folder) / "cache", Path(folder))


def first_to_reach(wanted, attempt, fewest, most):
    """`attempt` gives the recovery from so many tokens. If none is enough, this is the last one's."""
    tokens = fewest
    while True:
        seconds, recovery = timed(functools.partial(attempt, tokens))
        if recovery >= wanted or 2 * tokens > most:
            return {"tokens": tokens, "seconds": seconds, "recovery": recovery}
        tokens *= 2


def race(name, given, ours, plain, fewest):
    for side, attempt in (("holdback", ours), ("plain", plain)):
        measure = functools.partial(first_to_reach, given.recovery, attempt, fewest, given.most_tokens)
        step(f"recovery/{name}-{given.recovery}-{side}", measure)


def arguments(description, recovery):
    command = parser(description)
    command.add_argument("model", help="a fine-tune of benchmarks.finetunes; for the boundary also a hub name")
    command.add_argument("--recovery", type=float, default=recovery)
    command.add_argument("--most-tokens", type=int, default=66_000)
    return command.parse_args()


class _PastFirstLayer(Exception):
    pass


def first_states(network, layer, ids):
    states = []

    def stop(_layer, _inputs, output):
        states.append(output if torch.is_tensor(output) else output[0])
        raise _PastFirstLayer

    with layer.register_forward_hook(stop):
        try:
            network(input_ids=ids, use_cache=False)
        except _PastFirstLayer:
            return states[0]


def boundary():
    """Fitting a random layer 0 to the hidden states that the true one hands on, as `plan` does."""
    given = arguments(boundary.__doc__, 0.9)
    name = finetune(given.model, given.data[0]) / "model" if given.model in TUNINGS else given.model
    victim = open_model(str(name), LoadOptions(device="cpu"))
    examples = load_corpus(given.data, victim.tokenizer, rows=2000, max_tokens=ROW_TOKENS, seed=0).examples
    scoring = [Answer(example.ids[:1], example.ids[1:]) for example in examples[:SCORING_ROWS]]
    whole = StitchedModel.whole(victim.weights)
    teacher, start = assemble(whole).eval(), assemble(whole.replacing([0], RandomInit(victim.architecture, 0))).eval()
    recovery = plain_student.recovery_of(teacher, start, scoring)

    def queries(tokens):
        return within(tokens, iter(examples[SCORING_ROWS:]))

    def ours(tokens):
        with tempfile.TemporaryDirectory() as folder:
            fit = fit_private_layers(victim, None, (0,), queries(tokens), 0, temporary_cache(folder), SILENT)
        return recovery(assemble(fit.surrogate))

    def plain(tokens):
        rows = [torch.tensor(example.ids) for example in queries(tokens)]
        size = plain_student.BATCH_ROWS
        padded = [pad_sequence(rows[at : at + size], True, -1) for at in range(0, len(rows), size)]
        with torch.no_grad():
            true = victim.architecture.layers(teacher)[0]
            batches = [(ids, first_states(teacher, true, ids.clamp(min=0))) for ids in padded] * BOUNDARY_PASSES

        def trained(rate):
            network = copy.deepcopy(start).requires_grad_(False)
            layer = victim.architecture.layers(network)[0].requires_grad_()
            optimiser = torch.optim.AdamW(layer.parameters(), rate, fused=True)
            schedule = get_linear_schedule_with_warmup(optimiser, len(batches) // 10, len(batches))
            for ids, wanted in batches:
                (first_states(network, layer, ids.clamp(min=0)) - wanted)[ids >= 0].square().mean().backward()
                torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
                optimiser.step()
                schedule.step()
                optimiser.zero_grad()
            return network

        return max(recovery(trained(rate)) for rate in (1e-3, 3e-3, 1e-2))

    race(f"boundary-{given.model}", given, ours, plain, 2048)


def answers():
    """Training the whole base on answers with five log-probabilities each. The plain loop uses only their text."""
    given = arguments(answers.__doc__, 0.5)
    case = Case(given.model, given.data[0])
    victim, student = case.victim, case.student
    prompts = list(dict.fromkeys(tuple(prompt_of(example)) for example in case.examples))
    asked = Prompts(prompts[:SCORING_ROWS], prompts[SCORING_ROWS:], 100)
    source = AnswerSource(victim, asked, AnswerRequest(max_tokens=128, top_logprobs=5), case.cache / "race", SILENT)
    source.worth(given.most_tokens)
    scoring = source.for_scoring()
    teacher, start = (assemble(StitchedModel.whole(each.weights)) for each in (victim, student))
    recovery = plain_student.recovery_of(teacher, start, scoring)
    shared = {"student": student, "measure": ExactDivergence(victim, student, scoring), "progress": SILENT, "seed": 0}

    def ours(tokens):
        with tempfile.TemporaryDirectory() as folder:
            tutor = Tutor(hardware=Hardware(ProcessGroup(torch.device("cpu"))), cache=temporary_cache(folder), **shared)
            search = Search(tutor, source.worth(tokens), tokens, Recipe(lora_rank=0, learning_rate=RATES[1], passes=2))
            start_gap = float(tutor.start_gaps().sum())
            # As in `distil`, the search goes on only while the student is not good enough.
            if 1 - search.best.gap / start_gap < given.recovery:
                search.vary_rate()
            return 1 - search.best.gap / start_gap

    def plain(tokens):
        students = (plain_student.train(start, source.worth(tokens), tokens, rate) for rate in RATES)
        return max(map(recovery, students))

    race(f"answers-{given.model}", given, ours, plain, 500)


if __name__ == "__main__":
    run_part(__doc__, boundary, answers)
