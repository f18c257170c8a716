from typing import NamedTuple

from scaling.errors import UserError
from scaling.model.language_model import Prompt


class Example(NamedTuple):
    prompt: Prompt  # a conversation may have earlier turns of the assistant
    replies: tuple[str, ...] = ()  # the best first: one to imitate, a pair, or the choices of a question
    answer: str | None = None  # what a checker looks for in a reply
    task: str = ""
    place: str = ""  # its file and line, for messages


def plain_text(prompt: Prompt) -> str:
    """Of a conversation, its turns without their roles."""
    return prompt if isinstance(prompt, str) else "\n\n".join(turn["content"] for turn in prompt)


def with_replies(example: Example) -> Example:
    """A conversation in which the user has the last word goes back to the assistant's."""
    if example.replies:
        return example
    turns = [] if isinstance(example.prompt, str) else example.prompt
    for at in reversed(range(len(turns))):
        if turns[at]["role"] == "assistant":
            return example._replace(prompt=turns[:at], replies=(turns[at]["content"],))
    raise UserError(
        f"{example.place} has a prompt and no reply, such as a completion, an output or an answer."
    )
