"""The plain chat template, which a model that has none is given when it is tuned on conversations."""

from collections.abc import Sequence

from scaling.model.language_model import Chat, Message, TextCodec

TEMPLATE_FILE = "chat_template.jinja"
PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | capitalize }}:\n{{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
"""What `plain_chat` does, for `transformers` to read."""


def plain_chat(codec: TextCodec, turns: Sequence[Message], cued: bool = False) -> Chat:
    """A reply is tokenized apart from its cue, as it is when the model writes it. `cued` asks for another."""
    tokens, replies, text = [], [], ""

    def cue() -> list[int]:
        return (codec.encode_more if tokens else codec.encode_prompt)(f"{text}Assistant:\n")

    for turn in turns:
        if turn["role"] != "assistant":
            text += f"{turn['role'].capitalize()}:\n{turn['content']}\n\n"
            continue
        tokens += cue()
        start, text = len(tokens), ""
        tokens += [*codec.encode_more(turn["content"]), codec.end]
        replies.append(range(start, len(tokens)))
    return Chat(tokens + cue() if cued else tokens, replies)
