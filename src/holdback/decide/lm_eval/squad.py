"""SQuAD 2 on its answerable questions.

lm-eval's task crashes when given examples, has no score per row, and fetches its metric from the hub.
This one keeps its prompt. Unanswerable questions are dropped because an empty reply gets them all right.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def task_definition() -> dict[str, Any]:
    return {
        "task": "squadv2",
        "dataset_path": "lighteval/squad_v2",
        "output_type": "generate_until",
        "training_split": "train",
        "validation_split": "validation",
        "process_docs": _answerable,
        "doc_to_text": "Title: {{title}}\n\nBackground: {{context}}\n\nQuestion: {{question}}\n\nAnswer:",
        "doc_to_target": lambda row: row["answers"]["text"][0],
        "generation_kwargs": {"until": ["\n"], "do_sample": False},
        "process_results": lambda row, replies: grade(replies[0], row["answers"]["text"]),
        "metric_list": [
            {"metric": metric, "aggregation": "mean", "higher_is_better": True}
            for metric in ("HasAns_exact", "HasAns_f1")
        ],
    }


def grade(reply: str, answers: Sequence[str]) -> dict[str, float]:
    """Exact match and word F1, each against the answer that suits the reply best."""
    said = _normalised(reply)
    accepted = [words for words in map(_normalised, answers) if words]
    return {
        "HasAns_exact": float(said in accepted),
        "HasAns_f1": max((_word_f1(said, words) for words in accepted), default=0.0),
    }


def _answerable(rows: Any) -> Any:
    return rows.select([index for index, answers in enumerate(rows["answers"]) if answers["text"]])


def _normalised(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _word_f1(said: list[str], answer: list[str]) -> float:
    return 2 * (Counter(said) & Counter(answer)).total() / (len(said) + len(answer))
