"""The price and the text mark at any size, for a GPU.

Before it, run `benchmarks.audit rotation MODEL --device cuda` on EleutherAI's pythia-410m, pythia-1b and pythia-6.9b.
Their widths are 1,024, 2,048 and 4,096, and their samples take 6, 48 and 384 GiB of disk. After it, run
`benchmarks.training speed --device cuda`.
"""

import os
from dataclasses import asdict

import holdback
from benchmarks.common import WORK, parser, run_part, step
from benchmarks.trace_students import CUSTOMERS, SECRET
from benchmarks.trace_text import named
from holdback.core.cache import Cache
from holdback.core.option_groups import BaseOptions, LoadOptions
from holdback.core.progress import Progress
from holdback.data import load_corpus
from holdback.decide.distillation.run import DistilSettings, distil
from holdback.decide.distillation.student import Student
from holdback.guarding.text_mark import read_text_mark
from holdback.model.base_models import find_bases
from holdback.model.opening import open_model
from holdback.trace.options import SECRET_VARIABLE


def theft():
    """The price of a copy of any fine-tune from marked answers, and whether that copy names its key among 100."""
    command = parser(theft.__doc__)
    command.add_argument("model")
    command.add_argument("--base", required=True)
    command.add_argument("--tokens", type=int, default=32_000)
    command.add_argument("--device", default="cuda")
    given = command.parse_args()
    name = f"gpu/theft-{given.model.replace('/', '--')}-{given.tokens}"
    folder = WORK / name
    shared = {"data": given.data, "device": given.device}
    os.environ[SECRET_VARIABLE] = SECRET

    def price():
        holdback.mark(given.model, text=True, out=folder / "mark", **shared)
        bias = read_text_mark(folder / "mark").bias(SECRET, CUSTOMERS[0])
        victim, progress = open_model(given.model, LoadOptions(device=given.device)), Progress(shown=True)
        examples = load_corpus(given.data, victim.tokenizer, rows=2000, max_tokens=256, seed=0).examples
        bases = find_bases(victim, BaseOptions(names=(given.base,)), [each.ids for each in examples[:8]], progress)
        settings = DistilSettings(tokens=given.tokens, top_logprobs=0, enough=1.0, logit_bias=bias)
        student, cache = Student.of_base(bases.usable[0]), Cache(folder / "distil", folder)
        return asdict(distil(victim, student, examples, settings, cache, progress, keep=folder / "student"))

    def trace():
        return named(
            holdback.match(given.model, folder / "student", base=given.base, customer=CUSTOMERS, **shared).marks
        )

    step(f"{name}-price", price)
    step(f"{name}-mark", trace)


if __name__ == "__main__":
    run_part(__doc__, theft)
