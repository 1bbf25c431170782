"""Servers that cannot run in the tests, written from their source and documentation."""

import json
import re
import zlib
from types import MappingProxyType

import numpy as np

from tests.support.standins.engine import Engine
from tests.support.standins.hosting import Answer, Standin, refusal

HIDDEN = -9999.0


def ranked(values, count):
    return [int(token) for token in np.argsort(-values, kind="stable")[:count] if np.isfinite(values[token])]


def schema_choices(schema):
    if "enum" in schema:
        return [json.dumps(text) for text in schema["enum"]]
    ((name, inner),) = schema["properties"].items()
    return [json.dumps({name: text}) for text in inner["enum"]]


def pattern_choices(pattern):
    return [text[-1] for text in re.findall(r"\\.|[^|]", pattern[1:-1])]


def chat_prompt(body):
    return f"<user>{body['messages'][-1]['content']}<bot>"


def cuts(settings):
    return {name: settings[name] for name in ("top_k", "top_p", "min_p") if name in settings}


def as_sent(settings):
    return settings.get("seed")


def rekeyed(settings):
    """A seed that depends on every setting."""
    shaping = [settings.get("temperature"), cuts(settings), settings.get("prompt"), settings.get("messages")]
    shaping += [value for name, value in settings.items() if "penalty" in name]
    return settings.get("seed") and zlib.crc32(repr([settings["seed"], shaping]).encode())


class Compatible(Standin):
    """OpenAI's two routes. The defaults give nothing away, and each setting opens one thing."""

    owner = "someone"
    cap, over_cap = 5, "refused"
    bias = "refused"
    bias_limit, bias_count = 100, 300
    values = "raw"
    own_value = False
    """Whether the sampled token's value is given outside the list."""
    lists_sampled = False
    logprobs = True
    hottest = 2
    default_temperature = 1
    constraints = ()
    chosen_limit = 0
    echo = False
    gives_ids = False
    legacy_shape = True
    meta = None
    seed_of = staticmethod(rekeyed)
    max_prompts = max_choices = 1
    paths = ("/v1/completions", "/v1/chat/completions")
    others = MappingProxyType({})
    """Further routes that take only POST, each with its reply."""

    def __init__(self, engine=None, **settings):
        super().__init__()
        self.engine, self.model = engine or Engine(), "toy"
        self.number = float
        self.edit = lambda reply, body: None
        for name, value in settings.items():
            assert hasattr(self, name), name
            setattr(self, name, value)

    def answer(self, path, body):
        if path == "/v1/models":
            return {"object": "list", "data": [{"id": self.model, "owned_by": self.owner, "meta": self.meta}]}
        if path in self.others:
            if not body:
                raise refusal("Method Not Allowed", 405) if body is None else refusal("a field is missing", 422)
            return self.others[path]
        if path not in self.paths:
            return self.native(path, body)
        prompts = body["prompt"] if isinstance(body.get("prompt", [0])[0], str) and type(body["prompt"]) is list else []
        if len(prompts) > self.max_prompts or body.get("n", 1) > self.max_choices:
            raise refusal("too many prompts or choices")
        reply = self.complete(body | {"prompt": prompts[0]} if prompts else body, chat="chat" in path)
        reply["choices"] *= max(1, len(prompts)) * body.get("n", 1)
        self.edit(reply, body)
        if body.get("stream"):
            events = f"data: {json.dumps(reply).replace('message', 'delta')}\n\ndata: [DONE]\n\n"
            raise Answer(200, events, {"Content-Type": "text/event-stream"})
        return reply

    def native(self, path, body):
        raise refusal("Not Found", 404)

    def count(self, asked):
        if asked is not None and asked > self.cap and self.over_cap == "refused":
            raise refusal(f"at most {self.cap} logprobs", 422 if self.owner == "tgi" else 400)
        return None if asked is None or not self.logprobs else min(asked, self.cap)

    def check_ids(self, tokens):
        assert all(0 <= int(token) < self.engine.size for token in tokens), "an id out of range kills this server"

    def complete(self, body, chat):
        engine = self.engine
        count = self.count(
            (body.get("top_logprobs", 0) if body.get("logprobs") else None) if chat else body.get("logprobs")
        )
        temperature = body.get("temperature", self.default_temperature)
        if temperature > self.hottest:
            raise refusal("temperature is too high")
        tokens = engine.encode(chat_prompt(body) if chat else body["prompt"])
        chosen = body.get("logprob_token_ids") if self.chosen_limit else None
        if chosen and (len(chosen) > self.chosen_limit or count is None):
            raise refusal("too many logprob_token_ids, or no logprobs")
        self.check_ids([*tokens, *(chosen or [])])
        positions = engine.generate(
            tokens,
            body["max_tokens"],
            temperature=temperature,
            seed=self.seed_of(body),
            **cuts(body),
            **self.steering(body),
        )
        text = b"".join(engine.names[position.token] for position in positions).decode(errors="replace")
        choice = {"message": {"content": text}} if chat else {"text": text}
        as_ids = self.gives_ids and body.get("return_tokens_as_token_ids")
        echoed = engine.score(tokens) if self.echo and body.get("echo") and not chat else []
        shape = self.legacy if self.legacy_shape and not chat else self.content
        lists = [self.listed(position, count, chosen) for position in [*echoed, *positions] if count is not None]
        choice["logprobs"] = shape(lists, as_ids) if lists else None
        if self.echo and self.gives_ids and body.get("prompt_logprobs") is not None:
            choice["prompt_logprobs"] = [None] + [
                {str(each.token): {"logprob": each.raw[each.token], "decoded_token": engine.text(each.token)}}
                for each in engine.score(tokens)
            ]
        usage = {"prompt_tokens": len(tokens), "completion_tokens": len(positions)}
        return {"model": self.model, "choices": [choice], "usage": usage}

    def steering(self, body):
        found = {}
        if (bias := body.get("logit_bias")) and self.bias != "ignored":
            if self.bias == "refused" or len(bias) > self.bias_count:
                raise refusal("logit_bias is not supported", 422)
            self.check_ids(bias)
            found["bias"] = {token: np.clip(each, -self.bias_limit, self.bias_limit) for token, each in bias.items()}
        for field in set(self.constraints) & set(body):
            if field == "allowed_token_ids":
                self.check_ids(body[field])
                found["allowed"] = body[field]
            elif field == "response_format":
                if (spelled := self.schema_in(body[field])) is None:
                    raise refusal("unknown response_format")
                found["choices"] = schema_choices(spelled)
            elif field == "bad_words":
                found["bias"] = {t: -1e4 for t in range(self.engine.size) if self.engine.text(t).strip() in body[field]}
            else:
                found["choices"] = pattern_choices(body[field]) if "regex" in field else body[field]["choice"]
        return found

    def schema_in(self, response_format):
        return response_format.get("json_schema", {}).get("schema")

    def listed(self, position, count, chosen=None):
        """The sampled token with its value, then the list."""
        values = position.raw if self.values == "raw" else position.processed
        tokens = chosen or ranked(values, count)
        shown = self.own_value or position.token in ranked(values, self.cap or 1)
        if self.lists_sampled:
            tokens = [position.token, *tokens]
        own = position.token, self.number(values[position.token]) if shown else HIDDEN
        return own, [(token, self.number(max(values[token], HIDDEN))) for token in tokens]

    def name(self, token, as_ids):
        return f"token_id:{token}" if as_ids else self.engine.text(token)

    def legacy(self, lists, as_ids):
        return {
            "tokens": [self.name(token, as_ids) for (token, _), _ in lists],
            "token_logprobs": [value for (_, value), _ in lists],
            "top_logprobs": [{self.name(token, as_ids): value for token, value in top} for _, top in lists],
        }

    def content(self, lists, as_ids=False):
        def entry(token, value):
            return {"token": self.name(token, as_ids), "bytes": self.bytes_of(token), "logprob": value}

        return {"content": [{**entry(*own), "top_logprobs": [entry(*pair) for pair in top]} for own, top in lists]}

    def bytes_of(self, token):
        return list(self.engine.names[token])


class Vllm(Compatible):
    owner, cap, seed_of = "vllm", 20, staticmethod(as_sent)
    bias, bias_count = "applied", 1024
    own_value = lists_sampled = echo = gives_ids = True
    constraints = ("allowed_token_ids", "structured_outputs", "response_format", "bad_words")
    chosen_limit = 256
    max_prompts = max_choices = 10**4
    others = MappingProxyType({"/generative_scoring": {"data": [{"index": 0, "score": 0.25}]}})

    def native(self, path, body):
        if path != "/v1/chat/completions/batch":
            return super().native(path, body)
        asked = {name: value for name, value in body.items() if name not in ("allowed_token_ids", "bad_words")}
        return self.complete(asked | {"messages": body["messages"][0], "prompt_logprobs": None}, chat=True)


class Sglang(Compatible):
    owner, hottest = "sglang", 1e9
    bias, bias_limit, bias_count, values = "applied", 1e30, 10**6, "processed"
    own_value = echo = True
    constraints = ("regex", "response_format")
    others = MappingProxyType({"/v1/score": {"scores": [[0.25, 0.5]]}, "/get_weights_by_name": [[0.5]]})

    def count(self, asked):
        if asked is not None and asked > self.engine.size:
            # Before 1.0 this stops the scheduler.
            self.before = lambda *_: Answer(None)
            raise Answer(None)
        self.cap = self.engine.size
        return asked

    def native(self, path, body):
        if path == "/get_model_info":
            return {"model_path": self.model, "is_generation": True}
        if path == "/vertex_generate":
            return {"predictions": [self.generate(body["instances"][0] | body["parameters"])]}
        return self.generate(body) if path == "/generate" else super().native(path, body)

    def generate(self, body):
        if "sampling_params" not in body:
            raise refusal("text or input_ids is required")
        if isinstance(body.get("text"), list):
            return [self.generate(body | {"text": body["text"][0]})] * len(body["text"])
        engine, sampling = self.engine, body["sampling_params"]
        tokens, chosen = engine.encode(body.get("text") or body["input_ids"]), body.get("token_ids_logprob", [])
        self.check_ids([*tokens, *chosen])
        # A bias at the top of this route's body is not read.
        steering = self.steering(sampling)
        if "json_schema" in sampling:
            steering["choices"] = schema_choices(json.loads(sampling["json_schema"]))
        count = self.count(body.get("top_logprobs_num", 0))
        positions = engine.generate(
            tokens,
            sampling["max_new_tokens"],
            temperature=sampling["temperature"],
            seed=sampling.get("sampling_seed"),
            **cuts(sampling),
            **steering,
        )

        def triple(position, token):
            text = engine.text(token) if body.get("return_text_in_logprobs") else None
            return [max(position.processed[token], HIDDEN), token, text]

        meta = {"prompt_tokens": len(tokens), "completion_tokens": len(positions)}
        if body.get("return_logprob"):
            meta["output_token_logprobs"] = [triple(each, each.token) for each in positions]
            meta["output_top_logprobs"] = [[triple(p, t) for t in ranked(p.processed, count)] for p in positions]
            meta["output_token_ids_logprobs"] = [[triple(each, token) for token in chosen] for each in positions]
            if body.get("logprob_start_len") == 0:
                scored = [triple(each, each.token) for each in engine.score(tokens)]
                meta["input_token_logprobs"] = [[None, tokens[0], None], *scored]
        if body.get("return_hidden_states"):
            meta["hidden_states"] = [[0.5] * engine.width]
        return {"text": "".join(engine.text(each.token) for each in positions), "meta_info": meta}


class Tgi(Compatible):
    owner, values, own_value, hottest = "tgi", "processed", True, 1e9
    prefill, seed_of = False, staticmethod(as_sent)
    constraints = ("response_format",)

    def schema_in(self, response_format):
        return response_format.get("value")

    def complete(self, body, chat):
        if not chat and not isinstance(body["prompt"], str):
            raise refusal("the prompt must be text", 422)
        return super().complete(body if chat else {**body, "logprobs": None}, chat)

    def bytes_of(self, token):
        return None

    def native(self, path, body):
        if path == "/info":
            return {"model_id": self.model, "max_concurrent_requests": 128}
        if path != "/generate":
            return super().native(path, body)
        if "inputs" not in body:
            raise refusal("missing field `inputs`", 422)
        engine, asked, choices = self.engine, body["parameters"], None
        if asked.get("decoder_input_details") and not self.prefill:
            raise refusal("`decoder_input_details` needs --enable-prefill-logprobs", 422)
        if grammar := asked.get("grammar"):
            choices = (pattern_choices if grammar["type"] == "regex" else schema_choices)(grammar["value"])
        count, tokens = self.count(asked.get("top_n_tokens", 0)), engine.encode(body["inputs"])
        temperature = asked["temperature"] if asked["do_sample"] else 0
        positions = engine.generate(
            tokens, asked["max_new_tokens"], temperature=temperature, seed=asked.get("seed"), choices=choices
        )

        def entry(position, token):
            return {"id": token, "text": engine.text(token), "logprob": position.processed[token]}

        details = {
            "tokens": [entry(each, each.token) for each in positions],
            "top_tokens": [[entry(each, token) for token in ranked(each.processed, count)] for each in positions],
            "prefill": [entry(p, p.token) for p in engine.score(tokens)] if asked.get("decoder_input_details") else [],
        }
        text = "".join(engine.text(each.token) for each in positions)
        return {"generated_text": text, **({"details": details} if asked.get("details") else {})}


class Ollama(Compatible):
    owner, cap, bias, own_value, legacy_shape, hottest = "library", 20, "ignored", True, False, 1e9
    constraints, seed_of = ("response_format",), staticmethod(as_sent)
    others = MappingProxyType({f"/api/{verb}": {"status": "success"} for verb in ("copy", "delete", "push")})

    def complete(self, body, chat):
        return super().complete(body | {"top_k": 40, "min_p": 0}, chat)

    def native(self, path, body):
        engine = self.engine
        if path == "/api/tags":
            return {"models": [{"name": self.model}]}
        if path == "/api/show":
            return {"model_info": {"llama.vision.embedding_length": 7, "llama.embedding_length": engine.width}}
        if path not in ("/api/generate", "/api/chat"):
            return super().native(path, body)
        options, chat = body["options"], path == "/api/chat"
        count = self.count(body.get("top_logprobs", 0) if body.get("logprobs") else None)
        tokens = engine.encode(chat_prompt(body) if chat else body["prompt"])
        positions = engine.generate(
            tokens,
            options["num_predict"],
            temperature=options["temperature"],
            seed=options.get("seed"),
            choices=schema_choices(body["format"]) if "format" in body else None,
            **cuts(options),
        )
        text = "".join(engine.text(each.token) for each in positions)
        reply = {"model": self.model, "done": True, "prompt_eval_count": len(tokens), "eval_count": len(positions)}
        if count is not None:
            reply["logprobs"] = self.content([self.listed(each, count) for each in positions])["content"]
        return {**reply, **({"message": {"content": text}} if chat else {"response": text})}
