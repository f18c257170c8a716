from typing import NamedTuple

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
