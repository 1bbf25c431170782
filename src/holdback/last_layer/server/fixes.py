"""What to change on each kind of server, and where security standards describe the risk."""

from holdback.results.endpoint import ServerKind
from holdback.servers.listings import HARMLESS_CAP

_OWASP = "OWASP LLM10:2025 Unbounded Consumption"
LAYER_REFERENCES = (_OWASP, "MITRE ATLAS AML.T0024.002 Extract AI Model")
WIDTH_REFERENCES = (_OWASP, "MITRE ATLAS AML.T0014 Discover AI Model Family")
WIDTH_CHANNEL = "metadata"

_FLAGS: dict[tuple[ServerKind | None, str], str] = {
    ("vLLM", "top_k"): f"Start vLLM with --max-logprobs {HARMLESS_CAP} or less.",
    ("TGI", "top_k"): f"Start TGI with --max-top-n-tokens {HARMLESS_CAP} or less.",
    ("TGI", "prompt_logprobs"): "Start TGI without --enable-prefill-logprobs.",
    ("guard", "top_k"): f"Start the guard with --top-logprobs {HARMLESS_CAP} or less.",
    ("guard", "bias_only"): "Start the guard without --bias-tokens, or limit each caller to far fewer requests.",
}
_GUARD_NOTES: dict[ServerKind | None, str] = {
    "TGI": " Give TGI --max-top-n-tokens 6, as the guard asks for one more than it shows.",
}


def fix_for(channel: str, server: ServerKind | None, root: str) -> str:
    if flag := _FLAGS.get((server, channel)):
        return flag
    if server == "guard":
        return "Start the guard without --allow-field, which passes fields unchecked."
    lacking = f"holdback knows no {server} flag for this. " if server else ""
    guard = f"Run `holdback guard {root}`, and let callers reach only the guard."
    return lacking + guard + _GUARD_NOTES.get(server, "")
