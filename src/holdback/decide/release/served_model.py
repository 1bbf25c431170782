"""Whether a server runs the model that is being released. The price of a copy is measured on that model alone."""

import random
from collections.abc import Sequence
from contextlib import suppress

import torch

from holdback.auditing.served import tokens_of
from holdback.auditing.server.session import Server, connect
from holdback.auditing.server.vocabulary import Vocabulary
from holdback.core.errors import HoldbackError
from holdback.core.option_groups import ServerOptions
from holdback.decide.release.result import Resemblance
from holdback.dialects.replies import Refused, Unanswered
from holdback.dialects.transport import Address
from holdback.model.batches import Row
from holdback.model.opening import Model
from holdback.trace.marks.text_run import CAP
from holdback.trace.marks.text_tokens import Answers
from holdback.trace.match.texts import open_generator

_MOST_PROMPTS = 64
_PROMPT_TOKENS = 32
_LARGEST_GAP = 2 * CAP + 0.5
"""In nats, from the model's likeliest token. The text mark can close twice its cap, and quantising a little more."""


def compare_with_server(
    model: Model, rows: Sequence[Row], address: Address, options: ServerOptions, most_tokens: int
) -> Resemblance:
    """Asks for the likeliest next token of some prompts. Another model gives some that this one never would."""
    prompts = _prompts(model, rows)[: min(_MOST_PROMPTS, most_tokens // _PROMPT_TOKENS)]
    replies = _next_tokens(model, prompts, address, options)
    ids_of: dict[str, list[int]] = {}
    for token, piece in enumerate(tokens_of(model.tokenizer)[: model.architecture.vocabulary_size]):
        ids_of.setdefault((piece or b"").decode(errors="replace").strip(), []).append(token)
    # Servers hide special tokens and parts of a character.
    replies = {prompt: text for prompt, text in replies.items() if text and "\ufffd" not in text}
    if not replies:
        return Resemblance(prompts=0, unlike=0)

    encoded = [model.tokenizer(prompt)["input_ids"] for prompt in replies]
    # The added token only marks the position to score.
    answers = Answers([(*ids, 0) for ids in encoded], [len(ids) for ids in encoded])
    log_chances = torch.cat(list(answers.log_chances(model.weights, model.parts)))
    unlike = 0
    for text, chances in zip(replies.values(), log_chances, strict=True):
        if text not in ids_of or chances.max() - chances[ids_of[text]].max() > _LARGEST_GAP:
            unlike += 1
    return Resemblance(prompts=len(replies), unlike=unlike)


def _prompts(model: Model, rows: Sequence[Row]) -> list[str]:
    """Stretches that end in the second half of a row, where its answer is."""
    draw = random.Random(0)
    prompts = []
    for row in rows:
        end = draw.randint(len(row) // 2, len(row) - 1)
        prompts.append(model.tokenizer.decode(row[max(0, end - _PROMPT_TOKENS) : end], skip_special_tokens=True))
    return list(dict.fromkeys(prompt.strip() for prompt in prompts if prompt.strip()))


def _next_tokens(model: Model, prompts: Sequence[str], address: Address, options: ServerOptions) -> dict[str, str]:
    """None from a server that only chats, since its template may add words of its own."""
    replies: dict[str, str] = {}
    if not prompts:
        return replies
    with suppress(HoldbackError), connect(address, options) as client:
        generator = open_generator(Server(client, Vocabulary(tokens_of(model.tokenizer)), 0), options)
        if generator.chat or generator.caller.min_length > 1:
            return replies
        for prompt in prompts:
            with suppress(Refused, Unanswered):
                replies[prompt] = generator.generate(prompt, tokens=1).text.strip()
    return replies
