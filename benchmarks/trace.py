"""Marks and origin, on real models and what thieves and honest people make of them.

--data is a JSONL file of instructions, such as Alpaca. llama-server and llama-quantize must be on PATH.
"""

import functools
import itertools
import os
from dataclasses import dataclass

import numpy as np
import peft
import torch
from scipy import stats

import holdback
from benchmarks.common import PYTHIA_14M, PYTHIA_70M, SMOLLM2, parser, step
from benchmarks.endpoint_models import SMOLLM2_BASE, UNLIMITED, gguf_of
from benchmarks.finetunes import CPU, TUNINGS, finetune
from benchmarks.trace_models import FOLDER, made, quantised, read_rows, siblings, train, tuned
from holdback.core.option_groups import LoadOptions
from holdback.model.batches import make_batches
from holdback.model.opening import open_model
from holdback.model.replay import head_input
from holdback.model.scoring import score_models
from holdback.model.states import sample_continuations
from holdback.model.stitching import StitchedModel
from holdback.trace.marks import evidence, patterns
from holdback.trace.marks.weights import layer_matrices
from holdback.trace.match.suspect import open_suspect
from holdback.training.head_loss import Teacher, head_loss
from holdback.training.objectives import NextTokenLoss
from tests.support import suspects
from tests.support.llama_server import guarded, llama_server

CUSTOMERS = ["alice", "bob", "carol"]
QUERY_TOKENS = 30_720
BOUNDARY = 1
LINEAR = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]


@functools.cache
def opened(name):
    return open_model(str(name), LoadOptions(device="cpu"))


def divergence(owner, suspect, data, tokens=1024):
    """KL(owner ‖ suspect) on rows that nothing was tuned or calibrated on."""
    model = opened(owner)
    rows = read_rows(model, data, tokens, token_limit=tokens, seed=7)
    theirs = StitchedModel.whole(open_suspect(str(suspect), model).weights)
    scores = score_models([theirs], rows, model.parts, reference=StitchedModel.whole(model.weights))[theirs]
    model.parts.clear()
    return float(scores.divergence.sum()) / sum(len(row) - 1 for row in rows)


def slopes_of(result):
    slopes = result.lineage.slopes if result.lineage else ()
    return [[round(value, 3) for value in (s.slope, s.stderr, s.residual, s.unevenness)] for s in slopes]


def traced(owner, suspect, data=None, **options):
    result = holdback.match(owner, suspect, customer=CUSTOMERS, **options)
    found = {mark.customer: [round(mark.z, 1), mark.p_value, mark.source] for mark in result.marks}
    return {**found, "slopes": slopes_of(result), **({"kl": divergence(owner, suspect, data)} if data else {})}


def marked(name, owner, customer):
    if not (FOLDER / f"{name}-{customer}" / "model").exists():
        holdback.mark(owner, customer=customer, out=FOLDER / f"{name}-{customer}")
    return FOLDER / f"{name}-{customer}" / "model"


def changed_copies(name, owner, unseen, rate=5e-5, rows=400):
    """Each is a function that gives the suspect's path."""
    alice, bob = (functools.partial(marked, name, owner, customer) for customer in CUSTOMERS[:2])
    copies = {
        "as-written": alice,
        "Q4_K_M": lambda: quantised(f"{name}-alice", alice()),
        "permuted-and-rotated": lambda: suspects.disguised(alice(), FOLDER / f"{name}-disguised"),
        "pruned": lambda: made(f"{name}-pruned", alice(), suspects.prune),
        "averaged": lambda: made(f"{name}-averaged", alice(), suspects.average_with(bob())),
    }
    copies["tuned"] = lambda: tuned(f"{name}-tuned", alice(), unseen, rate, "5", rows=rows)
    if name == "14m":
        copies["noise"] = lambda: made(f"{name}-noise", alice(), lambda network: suspects.add_noise(network, 0.05))
        copies["tuned-rotated-Q4_K_M"] = lambda: quantised(
            f"{name}-all", suspects.disguised(copies["tuned"](), FOLDER / f"{name}-tuned-disguised")
        )
    return copies


def weights_14m(data):
    folder = finetune("pythia-14m-full", data)
    owner, unseen = folder / "model", folder / "unseen.jsonl"
    for change, make in changed_copies("14m", owner, unseen).items():
        step(f"trace-weights-14m-{change}", lambda make=make: traced(owner, make(), unseen))

    lora = finetune("pythia-14m-lora", data) / "merged"

    def keep_low_rank(network):
        for own, public in zip(suspects.matrices(network), suspects.matrices(suspects.load(PYTHIA_14M)), strict=True):
            left, scales, right = torch.linalg.svd(own - public, full_matrices=False)
            own.copy_(public + left[:, :16] * scales[:16] @ right[:16])

    scrubbed = functools.partial(made, "lora-scrubbed", change=keep_low_rank)
    step("trace-weights-lora-scrubbed", lambda: traced(lora, scrubbed(marked("lora", lora, "alice")), unseen))


def weights_135m(data):
    folder, tuning = finetune("smollm2-135m-full", data), TUNINGS["smollm2-135m-full"]
    owner, unseen = folder / "model", folder / "unseen.jsonl"
    for change, make in changed_copies("135m", owner, unseen, tuning.learning_rate, tuning.rows).items():
        scored = unseen if change == "as-written" else None
        step(f"trace-weights-135m-{change}", lambda make=make, on=scored: traced(owner, make(), on))


def origin(data):
    folder, adapter = finetune("pythia-14m-full", data), finetune("pythia-14m-lora", data) / "model"
    owner, unseen, honest = folder / "model", folder / "unseen.jsonl", siblings(data)
    copies = {name: make() for name, make in changed_copies("14m", owner, unseen).items()}
    descendants = {
        **copies,
        "itself": owner,
        "bfloat16": made("bfloat16", owner, suspects.to_bfloat16),
        "Q8_0": quantised("14m", owner, "Q8_0"),
        "tuned-twice-as-fast": tuned("tuned-on-other-rows-twice-the-rate", owner, unseen, 1e-4, "3"),
        "tuned-on-the-same-rows": tuned("tuned-on-the-same-rows", owner, folder / "seen.jsonl", 5e-5, "3"),
    }
    innocent = {
        **honest,
        **{f"{name}-Q4_K_M": quantised(f"sibling-{name}", path) for name, path in honest.items()},
        "same-rows-rotated": suspects.disguised(honest["same-rows"], FOLDER / "sibling-disguised"),
        "lora-same-rows": adapter,
        "base": PYTHIA_14M,
        "base-Q4_K_M": quantised("base", PYTHIA_14M),
        "pythia-70m": PYTHIA_70M,
    }
    pairs = {f"descendant-{name}": (owner, path, {}) for name, path in descendants.items()}
    pairs |= {f"innocent-{name}": (owner, path, {}) for name, path in innocent.items()}
    pairs |= {
        "descendant-lora-merged": (adapter, adapter.with_name("merged"), {}),
        "descendant-lora-Q4_K_M": (adapter, quantised("lora", adapter.with_name("merged")), {}),
        "innocent-lora-full-same-rows": (adapter, owner, {}),
        "innocent-70m-deduped": (PYTHIA_70M, f"{PYTHIA_70M}-deduped", {"no_base": True}),
    }

    def measure(model, suspect, options):
        result = holdback.match(model, suspect, **options)
        return [result.origin, result.lineage.similarity, slopes_of(result)]

    for name, pair in pairs.items():
        step(f"trace-origin-{name}", functools.partial(measure, *pair))


def other_widths(_data):
    def measure(model, suspect):
        return holdback.match(model, suspect, no_base=True).lineage.embedding_fit

    for pair in itertools.combinations(("distilbert/distilgpt2", SMOLLM2, PYTHIA_14M, PYTHIA_70M), 2):
        name = "-".join(each.rpartition("/")[2] for each in pair)
        step(f"trace-other-width-{name}", functools.partial(measure, *pair))


def hardened(data):
    """The base with only its private layers tuned."""
    return tuned("hardened", PYTHIA_14M, finetune("pythia-14m-full", data) / "seen.jsonl", 1.5e-4, "0", BOUNDARY + 1)


def boundary(data):
    unseen = finetune("pythia-14m-full", data) / "unseen.jsonl"

    def measure(attack, rate):
        result = holdback.verify(
            hardened(data),
            private=f"0-{BOUNDARY}",
            base=PYTHIA_14M,
            data=unseen,
            max_tokens=128,
            scoring_rows=12,
            defence="marked",
            customer="alice",
            attacks=attack,
            budget=QUERY_TOKENS,
            learning_rate=rate,
            out=FOLDER / f"verify-{attack}",
        )
        (found,) = (each for each in result.attacks if each.name == attack)
        traces = {each.test: [round(each.z, 1), each.p_value] for each in found.traces}
        return {"cost": result.defence_cost.divergence, "kl": found.divergence, "recovery": found.recovery, **traces}

    step("trace-boundary-cost", lambda: cost_by_customer(data))
    for attack, rate in {"relative": 1.5e-4, "boundary-relative": 3e-4, "boundary": 3e-3}.items():
        step(f"trace-boundary-{attack}", functools.partial(measure, attack, rate))


class MarkedServer:
    """The hardened model as the holders of these keys see it, with their answers averaged."""

    def __init__(self, data, customers):
        self.model, secret = opened(hardened(data)), patterns.Secret.from_environment()
        self.runner = evidence.Runner(StitchedModel.whole(self.model.weights))
        rows = patterns.built_in_rows(self.model, patterns.CALIBRATION_TOKENS)
        size = patterns.calibrate_boundary(self.model.weights, self.model.parts, BOUNDARY, rows).strength
        features = patterns.token_features(secret, self.runner.network.get_input_embeddings().weight)
        zeros, tokens = torch.zeros(len(features), self.model.architecture.width), torch.arange(len(features))
        self.mark_of = lambda name: patterns.BoundaryMark(patterns.Pattern(secret, name), features, size)(zeros, tokens)
        self.added = sum(map(self.mark_of, customers)) / len(customers)
        network, seen = self.runner.network, []
        network.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
        self.model.architecture.layers(network)[BOUNDARY].register_forward_hook(
            lambda _, __, states: states + self.added[seen.pop()]
        )

    def subtract_estimate(self, rows):
        """As one who has read holdback's code: take off all of the change from the base that a token alone explains."""
        base, changes, ids = evidence.Runner(StitchedModel.whole(opened(PYTHIA_14M).weights)), [], []
        for batch in make_batches(rows, CPU):
            with torch.no_grad():
                own, public = (runner.run(batch, [BOUNDARY])[1][0] for runner in (self.runner, base))
            changes.append((own - public)[batch.real])
            ids.append(batch.ids[batch.real])
        change, ids = torch.cat(changes), torch.cat(ids)
        units = torch.nn.functional.normalize(base.network.get_input_embeddings().weight)
        units, change = units - units[ids].mean(0), change - change.mean(0)
        linear = units @ torch.linalg.lstsq(units[ids], change).solution
        sums = torch.zeros_like(linear).index_add_(0, ids, change - linear[ids])
        self.added -= linear + sums / (torch.bincount(ids, minlength=len(sums))[:, None] + 4)


@dataclass
class Distillation:
    server: MarkedServer
    rows: list

    def counted_tokens(self, row):
        return len(self.rows[row])

    def loss(self, trainee, batch):
        with torch.no_grad():
            ends = head_input(self.server.runner.network, batch.ids)[batch.real]
        own = head_input(trainee.network, batch.ids)[batch.real]
        return head_loss(trainee.head, own, Teacher(self.server.runner.head, ends))


def sample_text(network, rows, tokens):
    """Rows of 8 given tokens and 120 drawn ones."""
    prompts, drawn = [row[:8] for row in rows[: tokens // 120]], []
    for at in range(0, len(prompts), 64):
        drawn += sample_continuations(network, prompts[at : at + 64], 120, at)
    return [(*prompt, *rest) for prompt, rest in zip(prompts, drawn, strict=True)]


def cost_by_customer(data):
    """The size of a boundary mark is set once for all customers."""
    server, unseen = MarkedServer(data, ["alice"]), finetune("pythia-14m-full", data) / "unseen.jsonl"
    batches = make_batches(read_rows(server.model, unseen, 512, token_limit=512, max_tokens=64, seed=7), CPU)

    def answers(added):
        server.added = added
        ends = torch.cat([server.runner.run(batch, ())[0][batch.real] for batch in batches])
        return server.runner.head.logits(ends).log_softmax(-1)

    with torch.no_grad():
        clean = answers(0 * server.added)
        return sorted(
            float((clean.exp() * (clean - answers(server.mark_of(str(n))))).sum(-1).mean()) for n in range(10)
        )


def removal(data):
    unseen, owner = finetune("pythia-14m-full", data) / "unseen.jsonl", hardened(data)
    model = opened(owner)
    queries = read_rows(model, unseen, QUERY_TOKENS, token_limit=QUERY_TOKENS, max_tokens=128)

    def student(name, objective, rate=1.5e-4):
        return made(name, PYTHIA_14M, lambda network: train(model, network, objective(), rate, "0", BOUNDARY + 1))

    def from_text():
        rows = sample_text(MarkedServer(data, ["alice"]).runner.network, queries, QUERY_TOKENS)
        return NextTokenLoss(rows, [8] * len(rows))

    def with_lora(network):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=LINEAR, layers_to_transform=[*range(BOUNDARY + 1)])
        wrapped = peft.get_peft_model(network, config)
        train(model, network, Distillation(MarkedServer(data, ["alice"]), queries), 2e-3, "0")
        wrapped.merge_and_unload()

    def less_estimate():
        (server := MarkedServer(data, ["alice"])).subtract_estimate(queries)
        return Distillation(server, queries)

    distilled = functools.partial(student, "distilled", lambda: Distillation(MarkedServer(data, ["alice"]), queries))
    copies = {
        "distilled": distilled,
        "noise-1%": lambda: made("distilled-noise", distilled(), lambda each: suspects.add_noise(each, 0.01)),
        "lora": lambda: made("distilled-lora", PYTHIA_14M, with_lora),
        "two-keys": lambda: student("pooled", lambda: Distillation(MarkedServer(data, ["alice", "bob"]), queries)),
        "text-alone": lambda: student("from-text", from_text),
        "estimate-subtracted": lambda: student("subtracted", less_estimate),
    }
    for name, make in copies.items():
        step(f"trace-removal-{name}", lambda make=make: traced(owner, make(), unseen, base=PYTHIA_14M))

    def by_amount():
        secret, copy = (
            patterns.Secret.from_environment(),
            evidence.Runner(StitchedModel.whole(opened(distilled()).weights)),
        )
        tests = evidence.BehaviourTests(evidence.Runner(StitchedModel.whole(model.weights)), secret, [BOUNDARY], {})
        rows, figures = patterns.built_in_rows(model, 8192), {}
        text = sample_text(copy.network, read_rows(model, unseen, 600, seed=3), 32_768)
        for kind, source, amounts in (("distributions", rows, (512, 2048)), ("text", text, (8192, 32_768))):
            for tokens in amounts:
                some = patterns.first_tokens(source, tokens)
                found = tests.of(some, copy if kind == "distributions" else evidence.SampledText([8] * len(some)))
                figures[f"{kind} {tokens}"] = round(evidence.z_scores(found, patterns.Pattern(secret, "alice"))[0], 1)
        return figures

    step("trace-outputs-by-amount", by_amount)


def unused_keys(data):
    folder, secret = finetune("pythia-14m-full", data), patterns.Secret.from_environment()

    def measure():
        owner = opened(folder / "model")
        suspect = open_suspect(str(FOLDER / "14m-tuned"), owner)
        chosen = evidence.sampled_rows(secret, layer_matrices(owner.weights), 2**17)
        terms = tuple(
            evidence.weight_term(each, rows, owner.weights.files[each.on_disk], suspect.weights.files[each.on_disk])
            for each, rows in chosen.items()
        )
        model, copy = opened(hardened(data)), evidence.Runner(StitchedModel.whole(opened(FOLDER / "distilled").weights))
        behaviour = evidence.BehaviourTests(evidence.Runner(StitchedModel.whole(model.weights)), secret, [BOUNDARY], {})
        tests = [
            evidence.MarkTest("weights", None, terms),
            *behaviour.of(patterns.built_in_rows(model, 2048), copy, copy),
        ]
        z = np.array([evidence.z_scores(tests, patterns.Pattern(secret, f"unused {n}")) for n in range(10_000)])
        return {
            "smallest corrected p": evidence.corrected(z.max(), z.size),
            **{
                test.source: [each.std(), stats.kstest(each, "norm").pvalue]
                for test, each in zip(tests, z.T, strict=True)
            },
        }

    step("trace-unused-keys", measure)


def text(_data):
    def measure(owner, base, served):
        with llama_server(served()) as url, guarded(url, top_logprobs=0) as front:
            result = holdback.match(owner, front, base=base, rate=UNLIMITED)
        tests = [[test.prompts, test.agreed] for test in result.text_tests]
        return {"origin": result.origin, "tests": tests, "requests": result.traffic.requests}

    for name in (SMOLLM2, SMOLLM2_BASE):
        served = functools.partial(gguf_of, name, "Q4_K_M")
        step(f"trace-text-{name}-Q4_K_M", functools.partial(measure, SMOLLM2, SMOLLM2_BASE, served))


PARTS = (weights_14m, weights_135m, origin, other_widths, boundary, removal, unused_keys, text)

if __name__ == "__main__":
    command, by_name = parser(__doc__), {part.__name__: part for part in PARTS}
    command.add_argument("parts", nargs="*", default=list(by_name), help=", ".join(by_name))
    arguments = command.parse_args()
    os.environ["HOLDBACK_MARK_KEY"] = "the secret of holdback's benchmark"
    for part in arguments.parts:
        by_name[part](arguments.data[0])
