"""Splits a history that was sent as JSON text into pieces that later histories repeat."""

import re

# Starts with a literal, for which `re` scans several times faster.
_MESSAGE_IN_TEXT = re.compile(r'":(?:(?<=role":)|(?<="lc":)|(?<="type":) ?"(?:human|system)")')
# After an object that is an array item. Quotes inside a nested string are escaped, so it is rarely split.
_ITEM_END = re.compile(r'\}(?=,\s*\{\s*"|\s*\]+\s*(?:,\s*"|\}*\s*\Z))')
_WORKFLOW_PIECE = re.compile(
    r'(?:role|type)": ?"(?:system|developer)"|"SystemMessage"|"(?:parameters|input_schema)": ?\{'
)


def split_history_text(text: str, previous_pieces: list[str]) -> list[str]:
    """Split JSON text after each message, or return [] if it holds none. The pieces join to `text`.

    What `text` has in common with `previous_pieces` at its start and end is compared instead of scanned.
    """
    if not text.startswith(("[", "{")) or not _MESSAGE_IN_TEXT.search(text):
        return []
    pieces, last_pieces, start, end = [], [], 0, len(text)
    for piece in previous_pieces[:-1]:
        if not text.startswith(piece, start):
            break
        pieces.append(piece)
        start += len(piece)
    for piece in reversed(previous_pieces[1:]):
        if not text.endswith(piece, start, end):
            break
        last_pieces.append(piece)
        end -= len(piece)
    for match in _ITEM_END.finditer(text, start, end):
        pieces.append(text[start : match.end()])
        start = match.end()
    if start < end:
        pieces.append(text[start:end])
    return pieces + last_pieces[::-1]


def is_workflow_piece(piece: str) -> bool:
    """Return whether a piece from `split_history_text` is a system prompt or a tool definition."""
    return _WORKFLOW_PIECE.search(piece) is not None
