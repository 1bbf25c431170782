"""Which tests share a process, and which start first."""

from xdist.scheduler import LoadFileScheduling

# They share the release guide's folder and servers, which are slow to make.
_AFTER_THE_GUIDE = ("tests/release/test_guide.py", "tests/release/test_false_passes.py", "tests/release/test_served.py")
_SLOWEST = (
    *_AFTER_THE_GUIDE,
    "tests/verify/test_long_runs.py",
    "tests/verify/test_verify.py",
    "tests/project/test_guides.py",
    "tests/benchmark_scores/test_against_lm_eval.py",
    "tests/servers/test_real_servers.py",
    "tests/verify/test_controls.py",
    "tests/verify/test_sabotage.py",
    "tests/verify/test_sweep.py",
)


def place_of(test):
    """The slowest files go first, so that no process is left with one while the others idle."""
    file = test.nodeid.partition("::")[0]
    return _SLOWEST.index(file) if file in _SLOWEST else len(_SLOWEST)


class Scheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        file = super()._split_scope(nodeid)
        return _AFTER_THE_GUIDE[0] if file in _AFTER_THE_GUIDE else file
