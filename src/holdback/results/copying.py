"""Earlier names."""

from holdback.results.attacks import COPIED
from holdback.results.attacks import AttackResult as CopierResult

__all__ = ["COPIED", "CopierResult"]
