"""Messages in any provider's or framework's format, and the transcript that they make."""

from aether.normalization.messages.model import Message, ToolCall
from aether.normalization.messages.parsing import parse_messages
from aether.normalization.messages.text import get_opening_and_answer, get_previews, get_searchable_texts
from aether.normalization.messages.transcript import TranscriptBuilder, build_transcript

__all__ = [
    "Message",
    "ToolCall",
    "TranscriptBuilder",
    "build_transcript",
    "get_opening_and_answer",
    "get_previews",
    "get_searchable_texts",
    "parse_messages",
]
