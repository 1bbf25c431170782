"""One customer's result in the words of whoever signs. The report, the sign-off and the CI files all use these."""

from holdback.core.report import Tone
from holdback.core.results import Verdict
from holdback.core.words import name_layers, percent
from holdback.decide.assessment import Requirement
from holdback.decide.release.result import CustomerResult, Obstacle, ReleaseResult

CAVEAT = "The check covers the attacks and tests that were run on that day, and is no proof."
TERMS = (
    "“Leaks” means that the customer can copy the model, and “holds” that no attack tried could. The weights are the "
    "model's own files. A token is about three quarters of a word, and a quota limits how many a customer may use. A "
    "60% copy has closed 60% of the gap between a public model and this one. A mark is a faint secret pattern, "
    "different for each customer, that may show whose copy was taken."
)

_MOST_NAMED = 4
_MARKS = {"whole": "the weights", "split": "the hidden states", "api": "the answers", "hosted": "the answers"}
_PROBLEMS: dict[Obstacle, str] = {
    "unreachable": "Their server does not answer.",
    "no-key": "No key of theirs is known, so their server could not be called as they would call it.",
    "refused": "Their server refuses their key.",
    "another-key": "Their server takes their key for another customer's.",
    "open": "Their server answers anyone, with no key.",
    "shortcut": "Their server gives away numbers from which the model's last layer can be worked out.",
    "published-layers": "The published layers give the model away.",
    "no-limit": "Their key has no quota.",
    "uncounted": "Their server does not count tokens against their quota.",
    "above-file": "Their server allows them more tokens than the keys file does.",
    "unreadable-copy": "Their copy cannot be read.",
    "other-model": "Their copy is not this model.",
    "other-served-model": "Their server runs another model than this one.",
    "unjudged-adapter": "Their key may use an adapter that was not judged.",
    "as-is-adapter": "Their own adapter runs as they sent it, and could take the mark off unseen.",
    "other-weights": "Their folder holds other files, which may be weights with no mark.",
    "other-mark": "What they get carries another customer's mark.",
    "inconclusive": "The evidence is not enough to decide.",
    "untraced": "Their mark was not found in what they get.",
    "unaccepted": "Nobody has accepted that they can copy the model.",
    "expired": "The acceptance has expired.",
}


def plain(text: str) -> str:
    """A report shows what stands between backticks as code."""
    return text.replace("`", "ˋ")


def problem(obstacle: Obstacle) -> str:
    return _PROBLEMS[obstacle]


def headline(result: ReleaseResult) -> str:
    total = len(result.customers)
    failing = sum(not each.passes for each in result.customers)
    if failing == total > 1:
        return f"Do not release: none of the {total} customers passes."
    if failing:
        return f"Do not release: {_some(failing, total)} {'does' if failing == 1 else 'do'} not pass."
    leaking = sum(each.is_accepted_leak for each in result.customers)
    passes = "The release passes for the customers in the file" if result.unlisted_keys else "The release passes"
    if leaking:
        return f"{passes}, with an accepted risk: {_some(leaking, total)} can copy the model."
    return f"{passes}. No attack that was tried copied the model."


def summary(result: ReleaseResult) -> tuple[str, ...]:
    failing = [f"{each.name}: {problem(each.obstacles[0])}" for each in result.customers if not each.passes]
    return tuple(line for line in (headline(result), *failing, unlisted(result)) if line)


def tone(result: ReleaseResult) -> Tone:
    if not result.passes:
        return "bad"
    return "good" if result.verdict == "holds" and not result.unlisted_keys else "unsure"


def _some(count: int, total: int) -> str:
    if total == 1:
        return "the one customer"
    return f"all {total} customers" if count == total else f"{count} of {total} customers"


def unlisted(result: ReleaseResult) -> str:
    """Empty if every key has a table."""
    names = result.unlisted_keys
    if not names:
        return ""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"Not judged, though they have a key that works: {', '.join(names[:_MOST_NAMED])}{more}."


def since(result: ReleaseResult) -> str:
    """Empty without `--previous`."""
    if result.previous is None:
        return ""
    before = {each.name: _standing(each.verdict, each.passes) for each in result.previous}
    now = {each.name: _standing(each.verdict, each.passes) for each in result.customers}
    changes = [
        f"{name} went from “{before.get(name, 'not listed')}” to “{now.get(name, 'not listed')}”"
        for name in now | before
        if before.get(name) != now.get(name)
    ]
    return f"Since the previous check, {'; '.join(changes) or 'no verdict has changed'}."


def _standing(verdict: Verdict, passes: bool) -> str:
    if not passes:
        return f"{verdict}; does not pass"
    return "leaks; accepted" if verdict == "leaks" else "holds; passes"


def outcome(customer: CustomerResult) -> str:
    return _standing(customer.verdict, customer.passes)


def what_they_get(customer: CustomerResult) -> str:
    if customer.deployment == "whole":
        return "The weights"
    layers = name_layers(customer.assessment.private_layers) if customer.assessment else "the private layers"
    got = {
        "api": "Answers",
        "hosted": f"Answers, and the weights but for {layers}",
        "split": f"Hidden states, and the weights but for {layers}",
    }[customer.deployment]
    adapter = ", with their own adapter" if customer.adapter else ""
    return f"{got}{adapter}; {_allowance(customer)}"


def _allowance(customer: CustomerResult) -> str:
    server = customer.server_evidence
    if server is None or (server.limit == "untested" and server.access != "open"):
        return "limit not tested"
    if server.access == "open" or server.limit in ("none", "uncounted"):
        return "no limit"
    if server.quota is None:
        return f"{server.monthly_quota:,} tokens a month"
    return f"{server.quota:,} tokens in all"


def cost_of_a_copy(customer: CustomerResult) -> str:
    if customer.deployment == "whole":
        return "Nothing"
    if copy := _cheapest_copy(customer):
        # A smaller amount than the first that was tried may do too.
        spent = f"At most {copy.query_tokens:,} tokens" if copy.query_tokens else "Nothing"
        return f"{spent}, for a {percent(copy.recovery)} copy"
    requirements = customer.assessment.requirements if customer.assessment else ()
    distil = next((each for each in requirements if each.kind == "answers"), None)
    if distil and distil.verdict == "holds":
        return "More than all quotas allow"
    return "Not measured"


def _cheapest_copy(customer: CustomerResult) -> Requirement | None:
    requirements = customer.assessment.requirements if customer.assessment else ()
    copies = [each for each in requirements if each.verdict == "leaks" and each.recovery is not None]
    return min(copies, key=lambda each: each.query_tokens or 0, default=None)


def their_mark(customer: CustomerResult) -> str:
    """Only where it was found. Whether a model trained on that would show it is not tested."""
    mark, place = customer.own_mark, _MARKS[customer.deployment]
    if customer.other_marks:
        return "Another customer's was found"
    if "as-is-adapter" in customer.obstacles:
        return "Their adapter could take it off"
    if mark is None:
        return "Not tested"
    if not mark.found:
        return f"Not found in {place}"
    return f"Found in {place}" if customer.deployment == "whole" else f"Found in {place}; not tested in a copy"


def remaining_risk(customer: CustomerResult) -> str:
    if not customer.passes:
        return problem(customer.obstacles[0])
    if customer.verdict == "holds":
        return "A stronger attack than those tried may copy the model."
    if customer.deployment == "whole":
        return "They can pass it on. The mark can name them only if you obtain the copy or can query it."
    copy, server = _cheapest_copy(customer), customer.server_evidence
    if copy and server and (copy.query_tokens or 0) < server.mark_tokens:
        return "They can train a copy. The cheapest takes too few tokens to be likely to show the mark."
    return "They can train a copy. One made from few tokens, or scrubbed on purpose, may not show the mark."


def acceptance(customer: CustomerResult) -> str:
    if customer.accept is None:
        return "Not needed" if customer.verdict == "holds" else "Nobody"
    ending = "expired" if "expired" in customer.obstacles else "until"
    return f"{customer.accept.by}, {ending} {customer.accept.until}"
