"""What to do about each obstacle. A command holds everything that the result knows."""

import datetime
import re
import shlex
from typing import Any
from urllib.parse import urlsplit

from holdback.core.option_groups import LoadOptions
from holdback.core.options import command_line
from holdback.data.options import DataOptions
from holdback.decide.plan.options import PlanOptions
from holdback.decide.release.result import CustomerResult, Obstacle, ReleaseResult
from holdback.decide.release.words import plain
from holdback.guarding.keys import DEFAULT_FILE

_QUOTA = 1_000_000
_ACCEPTED_FOR = datetime.timedelta(days=90)
_GUARD_PORT = 8081
_NEEDS_KEYS = {"open", "no-limit", "uncounted", "shortcut"}
_FIXES: dict[Obstacle, str] = {
    "unreachable": "Start the server, or correct their `url`.",
    "no-key": "Give them one with the `customer add` command above. If you revoked them, take their table out.",
    "published-layers": "No acceptance covers this. The `plan` command above finds what you can ship instead.",
    "other-model": "Make their copy again from this model.",
    "other-served-model": "Serve this model, or name the one that is served in `model`.",
    "other-weights": "Take those files out of the folder.",
    "other-mark": "Give each customer the copy, or the key, that has their own name.",
}


def commands(result: ReleaseResult) -> list[str]:
    """Those that need nothing filled in, and end by themselves. Customers may share one."""
    return list(dict.fromkeys(command for each in result.customers for command in _commands(result, each)))


def _commands(result: ReleaseResult, customer: CustomerResult) -> list[str]:
    obstacles, model, keys = set(customer.obstacles), result.settings.model, result.settings.keys
    server = customer.server_evidence
    needs_copy = customer.deployment == "whole" and obstacles & {"untraced", "other-model"}
    lines = []
    if "no-key" in obstacles or (obstacles & _NEEDS_KEYS and not keys):
        lines.append(command_line("customer", "add", customer.name, keys=keys))
    elif needs_copy and not result.has_secret:
        # The first customer brings the secret that marks are drawn from.
        lines.append(command_line("customer", "add", customer.name, quota=0, keys=keys))
    if "no-limit" in obstacles and keys and server and server.spent_in_all is not None:
        quota = server.spent_in_all + (server.spent or 0) + _QUOTA
        lines.append(command_line("customer", "set", customer.name, quota=quota, keys=keys))
    if needs_copy:
        folder = _folder(result, f"for-{customer.name}")
        lines.append(command_line("mark", model, customer=customer.name, **_inputs(result), keys=keys, out=folder))
    if _needs_text_mark(result, customer) and "data" in _inputs(result):
        lines.append(command_line("mark", model, text=True, **_inputs(result), out=_folder(result, "text-mark")))
    if "published-layers" in obstacles:
        need = "tuning" if customer.deployment == "split" else "answers"
        flags = {name: value for name, value in vars(result.settings).items() if name != "seeds"}
        lines.append(command_line("plan", model, **PlanOptions.without_defaults(flags | {"need": need})))
    return lines


def fix(result: ReleaseResult, customer: CustomerResult, obstacle: Obstacle) -> str:
    """For any obstacle but `inconclusive`, whose evidence is its advice."""
    if customer.deployment == "whole" and obstacle in ("untraced", "other-model"):
        copy = _code(f'copy = "{_folder(result, f"for-{customer.name}")}/model"')
        return f"Run the `mark` command above, and write {copy} in their table."
    if obstacle == "untraced":
        return _mark_the_server(result, customer)
    if obstacle in _NEEDS_KEYS:
        return _guard_the_server(result, customer, obstacle)
    if obstacle in ("refused", "another-key", "above-file"):
        return f"Their `url` must be that of a guard, or of holdback's own server, started with {_flags(result)}."
    if obstacle in ("unjudged-adapter", "as-is-adapter"):
        return _admit_the_adapter(result, customer, obstacle)
    if obstacle == "unreadable-copy":
        problem = customer.copy_evidence.problem if customer.copy_evidence else ""
        return f"Correct their `copy`. {plain(problem)}." if problem else "Correct their `copy`."
    until = datetime.date.fromisoformat(result.judged_on) + _ACCEPTED_FOR
    if obstacle == "unaccepted":
        line = f'`accept = {{ by = "", until = {until} }}`'
        return f"If the risk is worth it, add {line} to their table, with the name of whoever accepts it."
    if obstacle == "expired":
        return f"Have the risk accepted again, and write the new day, such as `until = {until}`."
    return _FIXES[obstacle]


def _needs_text_mark(result: ReleaseResult, customer: CustomerResult) -> bool:
    server = customer.server_evidence
    was_sought = result.has_secret and server is not None and server.access == "keyed" and not server.problem
    gets_answers = customer.deployment in ("api", "hosted")
    return was_sought and gets_answers and "untraced" in customer.obstacles and not customer.other_marks


def _mark_the_server(result: ReleaseResult, customer: CustomerResult) -> str:
    if not result.has_secret:
        return "No mark was looked for: the secret is neither beside the keys file nor in HOLDBACK_MARK_KEY."
    if customer.server_evidence and customer.server_evidence.problem:
        return f"{plain(customer.server_evidence.problem)}."
    if customer.deployment == "split":
        return f"Start their server again with {_flags(result, '--mark')}."
    if "data" not in _inputs(result):
        return "A mark is made from prompts like your customers'. Name a file of them as `data`, and check again."
    flags = _flags(result, "--mark", _folder(result, "text-mark"))
    return f"Run the `mark` command above, and start the guard again with {flags}."


def _guard_the_server(result: ReleaseResult, customer: CustomerResult, obstacle: Obstacle) -> str:
    server = customer.server_evidence
    is_guarded = server is not None and server.spent_in_all is not None
    if obstacle == "no-limit" and is_guarded and result.settings.keys:
        return "Give their key one with the `customer set` command above."
    if obstacle == "shortcut" and is_guarded:
        return "No acceptance covers this. Start the guard again with its default limits on what it gives out."
    if is_guarded or customer.deployment == "split":
        return f"Start their server again with {_flags(result)}."
    assert customer.url
    port = _GUARD_PORT + 1 if urlsplit(customer.url).port == _GUARD_PORT else None
    guard = _code(command_line("guard", customer.url, keys=result.settings.keys or DEFAULT_FILE, port=port))
    return f"Run {guard}, make its address their `url`, and keep your server's own out of their reach."


def _admit_the_adapter(result: ReleaseResult, customer: CustomerResult, obstacle: Obstacle) -> str:
    flags = {"model": result.settings.model, **_opening(result), "keys": result.settings.keys}
    admit = _code(command_line("customer", "set", customer.name, **flags, adapter="FOLDER"))
    advice = f"Admit their adapter with {admit}, where FOLDER holds the LoRA that they sent."
    if obstacle == "as-is-adapter":
        return advice
    return f"{advice} Take any other off the server and out of their `adapters`. If one is this model, serve it merged."


def _opening(result: ReleaseResult) -> dict[str, Any]:
    return LoadOptions.without_defaults(vars(result.settings)) | {"base": tuple(result.settings.base[:1])}


def _inputs(result: ReleaseResult) -> dict[str, Any]:
    return _opening(result) | DataOptions.without_defaults(vars(result.settings))


def _folder(result: ReleaseResult, name: str) -> str:
    """Each version of the model gets its own, so that nothing in use is replaced."""
    return re.sub(r"[^\w-]+", "-", f"{name}-{result.model.fingerprint[:6]}")


def _flags(result: ReleaseResult, *more: str) -> str:
    return _code(shlex.join(["--keys", result.settings.keys or DEFAULT_FILE, *more]))


def _code(text: str) -> str:
    return f"`{plain(text)}`"
