"""Find out what can be copied from a language model, and what to keep private.

The names in `__all__` are the public interface. Everything else may change between releases.
"""

from holdback.api.audit import audit
from holdback.api.check import check
from holdback.api.guard import GuardMiddleware, GuardPolicy, guard
from holdback.api.harden import harden
from holdback.api.join import join
from holdback.api.load import load
from holdback.api.mark import mark
from holdback.api.match import match
from holdback.api.plan import plan
from holdback.api.report import load_result, report
from holdback.api.reproduce import reproduce
from holdback.api.serve import serve
from holdback.api.split import split
from holdback.api.sweep import sweep
from holdback.api.tune import tune
from holdback.api.verify import verify
from holdback.errors import HoldbackError, InputError, LeakError, RunError
from holdback.results.audit import AuditResult
from holdback.results.check import CheckResult
from holdback.results.deployment import JoinResult, SplitResult, TuneResult
from holdback.results.harden import HardenResult
from holdback.results.mark import MarkResult
from holdback.results.match import MatchResult
from holdback.results.plan import PlanResult
from holdback.results.reproduction import ReproductionResult
from holdback.results.sweep import SweepResult
from holdback.results.verify import VerifyResult
from holdback.version import __version__

__all__ = [
    "AuditResult",
    "CheckResult",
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
    "ReproductionResult",
    "RunError",
    "SplitResult",
    "SweepResult",
    "TuneResult",
    "VerifyResult",
    "__version__",
    "audit",
    "check",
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
