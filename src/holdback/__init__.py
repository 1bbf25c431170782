"""Find out what can be copied from a language model, and what to keep private.

The names in `__all__` are the public interface. Everything else may change between releases.
"""

from holdback.api import (
    audit,
    check,
    customer_add,
    customer_list,
    customer_revoke,
    customer_rotate,
    customer_set,
    guard,
    harden,
    join,
    load,
    mark,
    match,
    plan,
    report,
    reproduce,
    serve,
    split,
    sweep,
    tune,
    verify,
)
from holdback.auditing.result import AuditResult
from holdback.core.errors import HoldbackError, InputError, LeakError, RunError
from holdback.customers.result import CustomerStatus
from holdback.decide.check.result import CheckResult
from holdback.decide.plan.result import PlanResult
from holdback.decide.release.result import ReleaseResult
from holdback.decide.verify.result import SweepResult, VerifyResult
from holdback.guarding.middleware import GuardMiddleware
from holdback.guarding.options import GuardPolicy
from holdback.papers.result import ReproductionResult
from holdback.reports import load_result
from holdback.ship.harden.result import HardenResult
from holdback.ship.split.result import JoinResult, SplitResult, TuneResult
from holdback.trace.marks.result import MarkResult, TextMarkResult
from holdback.trace.match.result import MatchResult
from holdback.version import __version__

__all__ = [
    "AuditResult",
    "CheckResult",
    "CustomerStatus",
    "GuardMiddleware",
    "GuardPolicy",
    "HardenResult",
    "HoldbackError",
    "InputError",
    "JoinResult",
    "LeakError",
    "MarkResult",
    "MatchResult",
    "PlanResult",
    "ReleaseResult",
    "ReproductionResult",
    "RunError",
    "SplitResult",
    "SweepResult",
    "TextMarkResult",
    "TuneResult",
    "VerifyResult",
    "__version__",
    "audit",
    "check",
    "customer_add",
    "customer_list",
    "customer_revoke",
    "customer_rotate",
    "customer_set",
    "guard",
    "harden",
    "join",
    "load",
    "load_result",
    "mark",
    "match",
    "plan",
    "report",
    "reproduce",
    "serve",
    "split",
    "sweep",
    "tune",
    "verify",
]
