"""A verification as JUnit XML."""

from pathlib import Path

from holdback import policy
from holdback.reporting.ci import check_ci_paths, write_ci_files
from holdback.results.verify import VerifyResult


def check_junit_path(path: Path) -> None:
    check_ci_paths(str(path))


def write_junit(result: VerifyResult, path: Path) -> None:
    write_ci_files(result, policy.assess_verification(result), str(path))
