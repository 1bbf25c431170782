"""One request in each API's words, and the text of its answer."""

CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{x}" for x in ("chat/completions", "completions", "responses", "messages")
)
OLLAMA_CHAT, GENERATE = "/api/chat", "/api/generate"
LIMITS = {CHAT: "max_tokens", COMPLETIONS: "max_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}
LIMITS |= {OLLAMA_CHAT: "num_predict", GENERATE: "num_predict"}
PROMPT = "abcd"


def body_for(route, model, way):
    """None if the route has no such way."""
    way = {name: value for name, value in way.items() if name not in ("drop", "together")}
    prompt = way.pop("prompt", PROMPT)
    if isinstance(prompt, list) and route != COMPLETIONS:
        return None
    if route not in (CHAT, COMPLETIONS) and "n" in way and "limit" not in way:
        return None
    body = {"model": model, "stream": way.pop("stream", False)}
    if route in (COMPLETIONS, GENERATE):
        body["prompt"] = prompt
    elif route == RESPONSES:
        body["input"] = prompt
    else:
        body["messages"] = [{"role": "user", "content": prompt}]
    if way.pop("reasons", False):
        body |= {"think": True} if route.startswith("/api/") else {"chat_template_kwargs": {"reasons": True}}
    if "limit" in way:
        way[LIMITS[route]] = way.pop("limit")
    return body | ({"options": way} if route.startswith("/api/") else way)


def texts_in(item):
    """What the model wrote, by each API's documented shape."""
    for choice in item.get("choices", []):
        said = choice.get("message") or choice.get("delta") or {}
        yield from (choice.get("text"), said.get("content"), said.get("reasoning_content"), said.get("reasoning"))
        yield from (call["function"].get("arguments") for call in said.get("tool_calls") or [])
    if "done" in item:
        said = item.get("message", item)
        yield from (said.get("content"), said.get("response"), said.get("thinking"))
    elif isinstance(item.get("delta"), str):
        yield item["delta"]
    elif item.get("type") in ("message", "content_block_delta"):
        for block in item.get("content") or [item.get("delta", {})]:
            yield from (block.get("text"), block.get("thinking"), block.get("partial_json"))
    for output in item.get("output", []):
        yield output.get("arguments")
        yield from (part["text"] for part in (output.get("content") or []) + (output.get("summary") or []))
