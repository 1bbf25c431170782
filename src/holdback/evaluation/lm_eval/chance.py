"""What a uniform guess scores on one row."""

import re
from typing import Any

_LETTERED_OPTION = re.compile(r"^\([A-Z]\) ", re.MULTILINE)
_TWO_WAY_ANSWERS = {"true", "false", "yes", "no", "valid", "invalid"}


def chance_level(subtask: Any, row: dict[str, Any]) -> float:
    if subtask.OUTPUT_TYPE == "multiple_choice":
        return 1 / len(subtask.doc_to_choice(row))
    # Most of BBH is multiple choice in all but form: the options are in the question.
    if subtask.task_name.startswith("bbh_"):
        if options := _LETTERED_OPTION.findall(row["input"]):
            return 1 / len(options)
        if row["target"].lower() in _TWO_WAY_ANSWERS:
            return 1 / 2
    return 0.0
