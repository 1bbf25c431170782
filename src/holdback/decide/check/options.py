"""The options of `check`."""

from dataclasses import dataclass

from holdback.auditing.options import AuditOptions
from holdback.core.errors import InputError
from holdback.core.option_groups import (
    MODEL_HELP,
    BaseOptions,
    LoadOptions,
    ServerOptions,
    TrainingOptions,
    epsilon_option,
    junit_option,
    require_layers_once,
    seed_option,
)
from holdback.core.options import Options, argument, group, option, option_of
from holdback.data.options import DataOptions
from holdback.decide.plan.options import PlanOptions
from holdback.decide.verify.options import AttackOptions

CONFIG_FILE = "holdback.toml"
DEPLOYMENTS = ("whole", "split", "hosted", "api")


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Options):
    """What the chosen deployment does not need is passed over, so that one file can serve several."""

    MAIN = ("deployment", "keys", "data", "url", "private", "plan")

    model: str = argument(MODEL_HELP, default="")
    deployment: str = option("", "What customers get: api (answers), whole (the weights), split or hosted.")
    private: str | None = option(
        None,
        "The private layers, such as 0-3. Default: a hardened model's prefix, or else the choice of `plan`.",
        takes="LAYERS",
    )
    plan: str | None = option(
        None, "Take the private layers, the price, the base and the data from this plan's folder.", takes="PATH"
    )
    keys: str | None = option(
        None, "The file of keys, whose quotas limit the answers. Default: no limit.", takes="PATH"
    )
    usage: str | None = option(
        None, "Where the keys' spent tokens are counted. Default: the keys' file + `.usage`.", takes="PATH"
    )
    student: str | None = option_of(PlanOptions, "student")
    budget: int | None = option_of(AttackOptions, "budget")
    keep_going: bool = option(False, "Run every attack to the full budget, also after a leak.")
    outputs: str = option_of(AttackOptions, "outputs")
    base: BaseOptions = group(BaseOptions)
    epsilon: float = epsilon_option()
    adversary_budget: int = option_of(AuditOptions, "adversary_budget")
    seed: int = seed_option()
    config: str | None = option(
        None, f"Read flags from this file. Default: {CONFIG_FILE}, if it is here.", takes="PATH", stored=False
    )
    data: DataOptions = group(DataOptions)
    scoring_rows: int | None = option_of(AttackOptions, "scoring_rows")
    seeds: int | None = option_of(AttackOptions, "seeds")
    training: TrainingOptions = group(TrainingOptions, without=("learning_rate",))
    url: str | None = option(None, "For api: your server's address, as customers reach it.", panel="Server")
    server: ServerOptions = group(ServerOptions, without=("route", "budget"))
    max_requests: int = option_of(
        ServerOptions, "budget", name="max_requests", help="For api: the most requests to send."
    )
    loading: LoadOptions = group(LoadOptions)
    junit: str | None = junit_option()
    sarif: str | None = option(
        None, "Write the findings to this SARIF file.", panel="Output", takes="PATH", stored=False
    )
    previous: str | None = option(
        None, "Say what changed since this earlier check's folder.", panel="Output", takes="PATH", stored=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise InputError("No model is named", f"Give MODEL, or set `model` in {CONFIG_FILE}.")
        # The file may have customers, each with a deployment.
        if self.deployment not in DEPLOYMENTS and (self.deployment or not self.config):
            raise no_deployment(self.deployment)
        if self.deployment == "api" and not self.url:
            raise InputError("The api deployment is checked by an audit of its server", "Give --url its address.")
        if self.keys is None:
            self.refuse(["usage"], "counts the tokens of keys, and there are none", "Add --keys FILE.")
        if self.private is not None or self.plan is not None:
            require_layers_once(self.private, self.plan)


def no_deployment(given: str) -> InputError:
    return InputError(
        f"--deployment is {given!r:.60}" if given else "No deployment is named",
        f"Give --deployment one of: {', '.join(DEPLOYMENTS)}. `holdback plan` compares them.",
    )
