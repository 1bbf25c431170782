"""The paper's benchmarks (its table 7), under lm-eval's names."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PaperTask:
    group: str
    shots: int
    metrics: tuple[str, ...]
    definitions: str
    """The folder under lm_eval/tasks that defines it."""


PAPER_TASKS = {
    "piqa": PaperTask("reasoning", 0, ("acc",), "piqa"),
    "hellaswag": PaperTask("reasoning", 0, ("acc",), "hellaswag"),
    "winogrande": PaperTask("reasoning", 0, ("acc",), "winogrande"),
    "arc_easy": PaperTask("reasoning", 0, ("acc",), "arc"),
    "arc_challenge": PaperTask("reasoning", 0, ("acc",), "arc"),
    "openbookqa": PaperTask("reading", 0, ("acc",), "openbookqa"),
    "lambada_openai": PaperTask("reading", 0, ("acc",), "lambada"),
    "boolq": PaperTask("reading", 0, ("acc",), "super_glue/boolq"),
    "squadv2": PaperTask("reading", 2, ("HasAns_exact", "HasAns_f1"), "squadv2"),
    "nq_open": PaperTask("knowledge", 5, ("exact_match",), "nq_open"),
    "triviaqa": PaperTask("knowledge", 5, ("exact_match",), "triviaqa"),
    "humaneval": PaperTask("code", 0, ("pass@1",), "humaneval"),
    "mbpp": PaperTask("code", 1, ("pass_at_1",), "mbpp"),
    "gsm8k": PaperTask("math", 8, ("exact_match",), "gsm8k"),
    "mmlu": PaperTask("general", 5, ("acc",), "mmlu/default"),
    "bbh_fewshot": PaperTask("general", 3, ("exact_match",), "bbh/fewshot"),
}

_RENAMED_DATASETS = {
    "lighteval/squad_v2": "squadv2",
    "mandarjoshi/trivia_qa": "triviaqa",
    "openai/openai_humaneval": "humaneval",
}
_SHARED_DATASETS = {
    ("allenai/ai2_arc", "ARC-Easy"): "arc_easy",
    ("allenai/ai2_arc", "ARC-Challenge"): "arc_challenge",
    ("aps/super_glue", "boolq"): "boolq",
}


def expand(names: Sequence[str]) -> list[str]:
    """Task names in the order given, with "paper" spelled out and no name twice."""
    return list(dict.fromkeys(task for name in names for task in (PAPER_TASKS if name == "paper" else [name])))


def data_folder(dataset: str, configuration: str | None) -> str:
    """The folder under --benchmark-data that stands in for a data set on the hub."""
    return (
        _SHARED_DATASETS.get((dataset, configuration or ""))
        or _RENAMED_DATASETS.get(dataset)
        or dataset.rpartition("/")[2]
    )
