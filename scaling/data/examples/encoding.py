"""An example's tokens, and which of them are the reply."""

from typing import NamedTuple

from scaling.model.language_model import Message, Prompt, TextCodec


class Marked(NamedTuple):
    tokens: list[int]
    scored: list[bool]  # for each token, whether the assistant wrote it


def encode_example(codec: TextCodec, prompt: Prompt, reply: str, earlier_turns: bool = True) -> Marked:
    """The reply closes with the token that ends it. `earlier_turns` of the assistant are scored too.

    A chat template may put more after that token, such as a newline, which is not scored.
    """
    if isinstance(prompt, str):
        given, written = codec.encode_prompt(prompt), [*codec.encode_more(reply), codec.end]
        return Marked(given + written, [False] * len(given) + [True] * len(written))
    tokens, replies = codec.encode_chat([*prompt, Message(role="assistant", content=reply)])
    scored = {at for span in (replies if earlier_turns else replies[-1:]) for at in span}
    return Marked(tokens, [at in scored for at in range(len(tokens))])
