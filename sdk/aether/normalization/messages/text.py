"""The previews and the searchable text of a transcript."""

from collections.abc import Sequence

from aether.normalization.messages.model import Message, format_value

PREVIEW_LENGTH = 200


def get_opening_and_answer(transcript: Sequence[Message]) -> tuple[str, str]:
    """Return the opening user message and the last answer. One that is absent is empty."""
    opening = next((item.content for item in transcript if item.role == "user" and item.content), "")
    answers = (item.content for item in reversed(transcript) if item.role == "assistant" and item.content)
    return opening, next(answers, "")


def get_previews(transcript: Sequence[Message]) -> tuple[str | None, str | None]:
    """Return the opening user message and the last answer, each as one line."""
    opening, answer = get_opening_and_answer(transcript)
    return _format_preview(opening), _format_preview(answer)


def _format_preview(text: str) -> str | None:
    line = " ".join(text.split(maxsplit=PREVIEW_LENGTH))
    return (line if len(line) <= PREVIEW_LENGTH else line[: PREVIEW_LENGTH - 1] + "…") or None


def get_searchable_texts(transcript: Sequence[Message]) -> list[str]:
    """Return what users, the model and tools said, and the arguments of tool calls."""
    texts = []
    for message in transcript:
        if message.role != "system":
            texts.append(message.content)
            texts += [format_value(call.arguments) for call in message.tool_calls if call.arguments]
    return [text for text in texts if text]
