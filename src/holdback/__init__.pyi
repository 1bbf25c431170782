# Written by scripts/write_stub.py from the commands' options. Do not edit.

from collections.abc import Sequence

from holdback.api import load, report
from holdback.auditing.result import AuditResult
from holdback.core.errors import HoldbackError, InputError, LeakError, RunError
from holdback.core.options import Layers, PathLike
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

def plan(
    model: PathLike,
    *,
    need: str = "answers",
    base: PathLike | Sequence[PathLike] | None = (),
    no_base: bool = False,
    student: PathLike | None = None,
    distil_tokens: int | None = None,
    price: float = 1.0,
    epsilon: float = 0.2,
    samples: int | None = None,
    max_samples: int | None = None,
    seeds: int = 3,
    curve: bool = False,
    fit_tokens: int | None = None,
    seed: int = 0,
    data: PathLike | Sequence[PathLike] | None = (),
    max_tokens: int = 512,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    stream: bool = False,
    out: PathLike | None = None,
    progress: bool = False,
) -> PlanResult:
    """Find out what each kind of customer can be given, and how. Start here.

    Each argument is the flag of the same name in `holdback plan --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def check(
    model: PathLike | None = None,
    *,
    deployment: str | None = None,
    private: Layers | None = None,
    plan: PathLike | None = None,
    keys: PathLike | None = None,
    usage: PathLike | None = None,
    student: PathLike | None = None,
    budget: int | None = None,
    keep_going: bool | None = None,
    outputs: str | None = None,
    base: PathLike | Sequence[PathLike] | None = None,
    no_base: bool | None = None,
    epsilon: float | None = None,
    adversary_budget: int | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    data: PathLike | Sequence[PathLike] | None = None,
    max_tokens: int | None = None,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    scoring_rows: int | None = None,
    seeds: int | None = None,
    epochs: int | None = None,
    batch_tokens: int | None = None,
    precision: str | None = None,
    micro_batch_tokens: int | None = None,
    recompute: bool | None = None,
    url: str | None = None,
    authorized: bool | None = None,
    served_model: str | None = None,
    rate: float | None = None,
    timeout: float | None = None,
    max_requests: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: PathLike | None = None,
    allow_pickle: bool | None = None,
    junit: PathLike | None = None,
    sarif: PathLike | None = None,
    previous: PathLike | None = None,
    out: PathLike | None = None,
    progress: bool = False,
) -> CheckResult | ReleaseResult:
    """Judge each customer in holdback.toml and write a page to sign, or judge one deployment.

    A key for a server is read from HOLDBACK_API_KEY.

    Each argument is the flag of the same name in `holdback check --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def customer_add(
    name: str,
    *,
    keys: PathLike = "keys.toml",
    quota: int | None = None,
    no_quota: bool = False,
    monthly_quota: int | None = None,
    no_monthly_quota: bool = False,
    requests_per_minute: int | None = None,
    adapters: str | Sequence[str] | None = (),
    usage: PathLike | None = None,
    adapter: PathLike | None = None,
    model: PathLike | None = None,
    base: PathLike | Sequence[PathLike] | None = (),
    data: PathLike | Sequence[PathLike] | None = (),
    max_tokens: int = 512,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    shared: PathLike | Sequence[PathLike] | None = (),
    mark: PathLike | None = None,
    tokens: int = 8000,
    as_is: bool = False,
    seed: int = 0,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    progress: bool = False,
) -> str:
    """Give a customer a new key.

    It makes the file of keys and your secrets too, if they are not there. With --adapter, it first tests a LoRA that
    they tuned on the public base, and trains your own from it, to serve to them alone.

    Each argument is the flag of the same name in `holdback customer add --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def customer_list(
    *, keys: PathLike = "keys.toml", usage: PathLike | None = None, days: int | None = None, progress: bool = False
) -> list[CustomerStatus]:
    """Show each customer's quota, usage, alerts and marked copies.

    Each argument is the flag of the same name in `holdback customer list --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def customer_set(
    name: str,
    *,
    keys: PathLike = "keys.toml",
    quota: int | None = None,
    no_quota: bool = False,
    monthly_quota: int | None = None,
    no_monthly_quota: bool = False,
    requests_per_minute: int | None = None,
    adapters: str | Sequence[str] | None = (),
    usage: PathLike | None = None,
    adapter: PathLike | None = None,
    model: PathLike | None = None,
    base: PathLike | Sequence[PathLike] | None = (),
    data: PathLike | Sequence[PathLike] | None = (),
    max_tokens: int = 512,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    shared: PathLike | Sequence[PathLike] | None = (),
    mark: PathLike | None = None,
    tokens: int = 8000,
    as_is: bool = False,
    seed: int = 0,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    progress: bool = False,
) -> None:
    """Change a customer's limits, or admit a new adapter for them.

    Each argument is the flag of the same name in `holdback customer set --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def customer_rotate(name: str, *, keys: PathLike = "keys.toml", progress: bool = False) -> str:
    """Replace a customer's key with a new one.

    Each argument is the flag of the same name in `holdback customer rotate --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def customer_revoke(name: str, *, keys: PathLike = "keys.toml", progress: bool = False) -> None:
    """Take a customer's key away, and keep them on record.

    Each argument is the flag of the same name in `holdback customer revoke --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def mark(
    model: PathLike,
    *,
    customer: str | None = None,
    text: bool = False,
    keys: PathLike | None = None,
    kl: float | None = None,
    base: PathLike | Sequence[PathLike] | None = (),
    seed: int = 0,
    data: PathLike | Sequence[PathLike] | None = (),
    max_tokens: int = 128,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    shard_mib: int = 512,
    out: PathLike,
    progress: bool = False,
) -> MarkResult | TextMarkResult:
    """Write a copy of a model that names its customer, or a mark for the guard to put on answers.

    Your secret is read from HOLDBACK_MARK_KEY, or from beside the keys file.

    Each argument is the flag of the same name in `holdback mark --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def guard(
    upstream: str,
    *,
    top_logprobs: int = 5,
    bias_tokens: int = 0,
    bias_limit: float = 100.0,
    decimals: int | None = None,
    noise: float | None = None,
    allow_schemas: bool = False,
    allow_field: str | Sequence[str] | None = (),
    allow_embeddings: bool = False,
    close_route: str | Sequence[str] | None = (),
    max_choices: int = 128,
    max_output_tokens: int | None = None,
    max_body_mib: int = 16,
    timeout: float = 3600.0,
    host: str = "127.0.0.1",
    port: int = 8081,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    cors_origin: str | Sequence[str] | None = (),
    keys: PathLike | None = None,
    usage: PathLike | None = None,
    mark: PathLike | None = None,
    requests_per_minute: int = 600,
    slots: int = 4,
    alert_tokens: int | None = None,
    plan: PathLike | None = None,
    progress: bool = False,
) -> None:
    """Run a proxy that limits each key, and keeps a server's last layer from leaking.

    It runs until SIGINT or SIGTERM.

    Each argument is the flag of the same name in `holdback guard --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def harden(
    model: PathLike,
    *,
    base: PathLike | Sequence[PathLike] | None = (),
    private: Layers | None = None,
    keep: float = 0.9,
    curve: bool = False,
    from_base: bool = False,
    seed: int = 0,
    data: PathLike | Sequence[PathLike] | None = (),
    max_tokens: int = 512,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    scoring_rows: int = 100,
    train_tokens: int | None = None,
    epochs: int = 2,
    learning_rate: float | None = None,
    batch_tokens: int | None = None,
    precision: str = "auto",
    micro_batch_tokens: int = 2048,
    recompute: bool = False,
    benchmarks: str | Sequence[str] | None = (),
    benchmark_data: PathLike | None = None,
    benchmark_rows: int | None = None,
    run_generated_code: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    shard_mib: int = 512,
    out: PathLike,
    progress: bool = False,
) -> HardenResult:
    """Move a fine-tune into its first layers, so that the rest is the public base.

    Each argument is the flag of the same name in `holdback harden --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def serve(
    private: PathLike,
    *,
    keys: PathLike | None = None,
    usage: PathLike | None = None,
    show_usage: bool = False,
    log_requests: bool = False,
    public: PathLike | None = None,
    whole: bool = False,
    adapter: str | Sequence[str] | None = (),
    top_logprobs: int = 5,
    chat_template: PathLike | None = None,
    verified: PathLike | None = None,
    accept_leak: bool = False,
    mark: PathLike | bool = False,
    mark_kl: float = 0.005,
    cache_mib: int = 1024,
    expiry: float = 600.0,
    max_batch: int = 64,
    max_length: int = 8192,
    max_batch_tokens: int = 32768,
    host: str = "127.0.0.1",
    port: int = 8000,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    base: PathLike | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    progress: bool = False,
) -> None:
    """Serve a model's answers behind the guard, or the private layers of a split.

    It runs until SIGINT or SIGTERM.

    Each argument is the flag of the same name in `holdback serve --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def split(
    model: PathLike,
    *,
    private: Layers | None = None,
    plan: PathLike | None = None,
    verified: PathLike | Sequence[PathLike] | None = (),
    base: PathLike | Sequence[PathLike] | None = (),
    no_base: bool = False,
    accept_leak: bool = False,
    publish_settings: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    shard_mib: int = 512,
    out: PathLike,
    progress: bool = False,
) -> SplitResult:
    """Write a model as a public and a private bundle.

    If publishing the public one would leak, neither is written.

    Each argument is the flag of the same name in `holdback split --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def join(
    public: PathLike, private: PathLike, *, shard_mib: int = 512, out: PathLike, progress: bool = False
) -> JoinResult:
    """Put two bundles together into the original model, bit for bit.

    Each argument is the flag of the same name in `holdback join --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def tune(
    public: PathLike,
    *,
    url: str | None = None,
    private_bundle: PathLike | None = None,
    states: PathLike | None = None,
    seed: int = 0,
    data: PathLike | Sequence[PathLike] | None = (),
    max_tokens: int = 512,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    rows: int = 100000,
    lora: int | None = None,
    epochs: int = 1,
    learning_rate: float | None = None,
    batch_tokens: int = 2048,
    precision: str = "float32",
    micro_batch_tokens: int = 2048,
    recompute: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    out: PathLike,
    progress: bool = False,
) -> TuneResult:
    """Train a LoRA on a public model, or fine-tune the public layers of a split.

    Each argument is the flag of the same name in `holdback tune --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def match(
    model: PathLike,
    url: PathLike,
    *,
    base: PathLike | Sequence[PathLike] | None = (),
    no_base: bool = False,
    customer: str | Sequence[str] | None = (),
    keys: PathLike | None = None,
    tokens: int | None = None,
    seed: int = 0,
    data: PathLike | Sequence[PathLike] | None = (),
    max_tokens: int = 128,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    vectors: int = 8,
    authorized: bool = False,
    served_model: str | None = None,
    route: str | Sequence[str] | None = (),
    budget: int = 5000,
    rate: float = 20.0,
    timeout: float = 120.0,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    out: PathLike | None = None,
    progress: bool = False,
) -> MatchResult:
    """Tell whether a suspect model is yours, and whose copy it is.

    A suspect's server is sent stretches of --data, and no key but HOLDBACK_SUSPECT_KEY.

    Each argument is the flag of the same name in `holdback match --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def verify(
    model: PathLike,
    *,
    deployment: str = "split",
    outputs: str = "logits",
    attacks: str | Sequence[str] | None = (),
    budget: int | None = None,
    base: PathLike | Sequence[PathLike] | None = (),
    no_base: bool = False,
    epsilon: float = 0.2,
    seed: int = 0,
    defence: str | None = None,
    strength: float | None = None,
    customer: str | None = None,
    data: PathLike | Sequence[PathLike] | None = (),
    max_tokens: int = 512,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    scoring_rows: int | None = None,
    preset: str = "default",
    seeds: int | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_tokens: int | None = None,
    precision: str = "auto",
    micro_batch_tokens: int = 2048,
    recompute: bool = False,
    benchmarks: str | Sequence[str] | None = (),
    benchmark_data: PathLike | None = None,
    benchmark_rows: int | None = None,
    run_generated_code: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    save_replicas: bool = False,
    private: Layers | None = None,
    plan: PathLike | None = None,
    search: bool = False,
    stop_at_leak: bool = False,
    junit: PathLike | None = None,
    out: PathLike | None = None,
    progress: bool = False,
) -> VerifyResult:
    """Run the attacks against a choice of private layers.

    Each argument is the flag of the same name in `holdback verify --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def sweep(
    model: PathLike,
    *,
    deployment: str = "split",
    outputs: str = "logits",
    attacks: str | Sequence[str] | None = (),
    budget: int | None = None,
    base: PathLike | Sequence[PathLike] | None = (),
    no_base: bool = False,
    epsilon: float = 0.2,
    seed: int = 0,
    defence: str | None = None,
    strength: float | None = None,
    customer: str | None = None,
    data: PathLike | Sequence[PathLike] | None = (),
    max_tokens: int = 512,
    format: str | None = None,
    columns: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    scoring_rows: int | None = None,
    preset: str = "default",
    seeds: int | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_tokens: int | None = None,
    precision: str = "auto",
    micro_batch_tokens: int = 2048,
    recompute: bool = False,
    benchmarks: str | Sequence[str] | None = (),
    benchmark_data: PathLike | None = None,
    benchmark_rows: int | None = None,
    run_generated_code: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    save_replicas: bool = False,
    private: Layers | Sequence[Layers] | None = (),
    prefixes: bool = False,
    every: int = 1,
    baselines: bool = False,
    out: PathLike | None = None,
    progress: bool = False,
) -> SweepResult:
    """Compare many choices of private layers, by default against finetune.

    Each argument is the flag of the same name in `holdback sweep --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def audit(
    target: PathLike,
    *,
    base: PathLike | Sequence[PathLike] | None = (),
    full: bool = False,
    defences: bool = False,
    logits: bool = False,
    save_layer: bool = False,
    adversary_budget: int = 10000000000,
    seed: int = 0,
    authorized: bool = False,
    served_model: str | None = None,
    route: str | Sequence[str] | None = (),
    budget: int = 5000,
    rate: float = 20.0,
    timeout: float = 120.0,
    weights: PathLike | None = None,
    price: float | None = None,
    dry_run: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    tokenizer: PathLike | None = None,
    allow_pickle: bool = False,
    out: PathLike | None = None,
    progress: bool = False,
) -> AuditResult:
    """Measure what a model's outputs, or a server's replies, give away about its last layer.

    A key for a server is read from HOLDBACK_API_KEY.

    Each argument is the flag of the same name in `holdback audit --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """

def reproduce(
    name: str,
    *,
    scale: str = "small",
    model: PathLike | None = None,
    data: PathLike | Sequence[PathLike] | None = (),
    benchmark_data: PathLike | None = None,
    budget: int | None = None,
    dry_run: bool = False,
    seed: int = 0,
    device: str = "auto",
    out: PathLike | None = None,
    progress: bool = False,
) -> ReproductionResult:
    """Run one of the papers' experiments, and test its claims.

    Each argument is the flag of the same name in `holdback reproduce --help`.
    Raises `InputError` for what cannot be used, and `RunError` for a run that fails.
    """
