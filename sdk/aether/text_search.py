"""The words of a text, the syntax of a text query, and the positions at which a query matches.

The search index, snippets and highlighting all use this tokenizer. The SQL function `aether.split_words`
mirrors it for queries written in SQL, and a test keeps the two equal.
"""

import re
import unicodedata
from bisect import bisect_right

type Span = tuple[int, int]
"""The start and the exclusive end of a substring, in code points."""

UNSEGMENTED_CHARACTERS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar, Khmer
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han, kana
    "\uac00-\ud7a3"  # Hangul, whose particles are attached to the word
)
"""A character class of the scripts that do not separate words with spaces."""

_SINGLE_CHARACTER_WORD = re.compile(f"([{UNSEGMENTED_CHARACTERS}\u2600-\u27bf\U0001f000-\U0001faff])")
# Accents, Hebrew and Arabic vowel marks, the soft hyphen, joiners and variation selectors.
_IGNORED = re.compile(
    "[\xad\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u0670\u200c\u200d\ufe00-\ufe0f]"
)
# Explicit ranges, because the character classes of Python and Postgres differ.
_SEPARATOR = re.compile(
    "[\x00-/:-@\\[-`{-\xbf\xd7\xf7\u02bc\u05be\u060c\u061b\u061f\u06d4\u0964\u0965\u2000-\u25ff\u27c0-\u2bff"
    "\u2e00-\u2e7f\u3000-\u3004\u3008-\u303f\u30fb\ud800-\udfff\ufe10-\ufe6f\ufeff\ufffd]"
)
# Lowercase letters that have no decomposition, or more than one form.
_LETTER_REPLACEMENTS = {"ß": "ss", "æ": "ae", "œ": "oe", "ς": "σ", "ı": "i", "ø": "o", "ł": "l", "đ": "d"}
_REPLACED_LETTER = re.compile(f"[{''.join(_LETTER_REPLACEMENTS)}]")
_FOLDED_ASCII = bytes(
    code if code > 127 else ord(chr(code).lower() if chr(code).isalnum() else " ") for code in range(256)
)
_FOLDED_ASCII_WITH_BOUNDARY = b"\x00" + _FOLDED_ASCII[1:]
_COMMON_PUNCTUATION = frozenset("\u2013\u2014\u2018\u2019\u201c\u201d\u2022")  # needs no normalization
# Includes single spaces, so that a sentence in another script is one match.
_NON_ASCII_RUN = re.compile("[^\x00-\x7f](?: ?[^\x00-\x7f]++)*+")
# A character with the voicing marks or Hangul jamo that normalization composes with it.
_NON_ASCII_CLUSTER = re.compile("[^\x00-\x7f][\u1160-\u11ff\u3099\u309a\uff9e\uff9f]*")
_QUOTE = '["“”„«»「」＂]'
_QUOTED = re.compile(f"{_QUOTE}(.*?){_QUOTE}", re.DOTALL)
_QUERY_DELIMITER = re.compile("[ \t\r\n\xa0\u3000\u3001\u3002\uff0c]")


def _fold_characters(match: re.Match[str]) -> str:
    if match[0] in _COMMON_PUNCTUATION:
        return " "
    text = _IGNORED.sub("", unicodedata.normalize("NFKD", match[0])).lower()
    text = _REPLACED_LETTER.sub(lambda letter: _LETTER_REPLACEMENTS[letter[0]], text)
    return " ".join(_SINGLE_CHARACTER_WORD.split(_SEPARATOR.sub(" ", unicodedata.normalize("NFC", text))))


def fold_text(text: str) -> bytes:
    """Return UTF-8 with case, accents and width folded, and with only spaces between the words.

    A word is a sequence of letters and digits, or one character of an unsegmented script.
    """
    if not text.isascii():
        text = _NON_ASCII_RUN.sub(_fold_characters, text)
    return text.encode().translate(_FOLDED_ASCII)


def fold_texts(texts: list[str]) -> bytes:
    """Fold each text as `fold_text` does, and join them with the word NUL, which no query contains."""
    folded = [text if text.isascii() else _NON_ASCII_RUN.sub(_fold_characters, text) for text in texts]
    if "\x00" in "".join(folded):
        folded = [text.replace("\x00", " ") for text in folded]
    return " \x00 ".join(folded).encode().translate(_FOLDED_ASCII_WITH_BOUNDARY)


def parse_query(query: str) -> list[tuple[bytes, ...]]:
    """Return the phrases that a text must contain, each as its folded words.

    A phrase is a quoted part, or a part without spaces such as `raj_sanchez_7340`. No other syntax exists.
    """
    parts = _QUOTED.findall(query) + _QUERY_DELIMITER.split(_QUOTED.sub(" ", query))
    return list(dict.fromkeys(words for part in parts if (words := tuple(fold_text(part).split()))))


class _FoldedText:
    """A text folded as by `fold_text`, with a mapping of offsets back to the original."""

    def __init__(self, text: str) -> None:
        # The folded and original offsets at which each ASCII range or cluster starts, alternately.
        self._folded_starts, self._original_starts = [0], [0]
        self.text = fold_text(text).decode() if text.isascii() else self._fold_clusters(text)

    def _fold_clusters(self, text: str) -> str:
        def fold_cluster(match: re.Match[str]) -> str:
            folded = _fold_characters(match)
            start = self._folded_starts[-1] + match.start() - self._original_starts[-1]
            self._folded_starts += (start, start + len(folded))
            self._original_starts += match.span()
            return folded

        return _NON_ASCII_CLUSTER.sub(fold_cluster, text).encode().translate(_FOLDED_ASCII).decode()

    def get_original_span(self, offset: int) -> Span:
        """Return the span that produced the folded character at `offset`."""
        index = bisect_right(self._folded_starts, offset) - 1
        start = self._original_starts[index]
        if index % 2:
            return start, self._original_starts[index + 1]
        start += offset - self._folded_starts[index]
        return start, start + 1


def find_phrase_matches(phrases: list[tuple[bytes, ...]], text: str) -> list[list[Span]]:
    """Return, for each phrase of `parse_query`, the spans at which it occurs in `text`."""
    folded = _FoldedText(text)
    # A word has no special characters. The lookbehind follows the first word, which lets `re` scan for it.
    patterns = [
        b"%s(?<![^ ]%s)%s(?![^ ])" % (first, first, b"".join(b" +" + word for word in rest))
        for first, *rest in phrases
    ]
    return [
        [
            (folded.get_original_span(match.start())[0], folded.get_original_span(match.end() - 1)[1])
            for match in re.finditer(pattern.decode(), folded.text)
        ]
        for pattern in patterns
    ]


def find_matches(query: str, text: str) -> list[Span]:
    """Return the sorted, disjoint spans of `text` that match any word or phrase of `query`."""
    merged: list[Span] = []
    for start, end in sorted(
        span for spans in find_phrase_matches(parse_query(query), text) for span in spans
    ):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
