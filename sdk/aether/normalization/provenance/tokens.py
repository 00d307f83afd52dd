"""Reduces text to tokens that ignore ordinary respelling: case, width, a URL's scheme and grouped digits."""

import re
import unicodedata
from collections.abc import Iterator

FIELD_SEPARATOR = "\0"

# An address, a path or a decimal is one token, so that a part of it is not a match. Scripts that are written
# without spaces have one token for each character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[^\W{_UNSPACED}]++"
_SUFFIXES = rf"(?:[.@+/%~-]++{_WORD})*+"
_TOKEN = re.compile(rf"{_WORD}{_SUFFIXES}|[\0{_UNSPACED}]|\.\./(?:\.\./)*+{_WORD}{_SUFFIXES}")
_ASCII_TOKEN = re.compile(_TOKEN.pattern, re.ASCII)
_GROUP = r"[a-z]{0,4}\d[a-z\d]{0,5}\b"
_GROUPED_NUMBER = re.compile(rf"(?<![^ ]){_GROUP}(?:[ .-](?:[a-z]{{4}} )?{_GROUP})+(?![^ ])")
_DIGIT = re.compile(r"\d")
_MIN_NUMBER_LENGTH = 9
_MAX_GROUPS = 9


def fold_spelling(text: str) -> str:
    text = text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()
    return text.replace("https://", " ").replace("http://", " ") if ":" in text else text


def list_tokens(text: str) -> list[str]:
    text = fold_spelling(text)
    tokens = (_ASCII_TOKEN if text.isascii() else _TOKEN).findall(text)
    return [token.removeprefix("www.") for token in tokens] if "www." in text else tokens


def list_spellings(value: str | float) -> list[str]:
    """Return each usual spelling of `value`, as tokens that are joined by spaces."""
    if isinstance(value, str):
        return [" ".join(tokens)] if (tokens := list_tokens(value.replace(FIELD_SEPARATOR, " "))) else []
    if isinstance(value, int) and abs(value) >= 10**15:
        texts = [str(value)]
    else:
        decimals = [f"{value:.0f}", f"{value:.1f}", f"{value:.2f}"]
        texts = [str(value), *(text for text in decimals if float(text) == value)]
    return [spelling for text in dict.fromkeys(texts) if (spelling := " ".join(list_tokens(text)))]


def _remove_group_separators(text: str) -> str:
    return text.replace(" ", "").replace(".", "").replace("-", "")


def compact_number(spelling: str) -> str | None:
    """Return an account or telephone number without its separators, or None for any other value."""
    number = _remove_group_separators(spelling)
    is_number = len(number) >= _MIN_NUMBER_LENGTH and number.isalnum()
    return number if is_number and sum(map(str.isdigit, number)) * 2 > len(number) else None


def iterate_grouped_numbers(tokens_text: str) -> Iterator[str]:
    """Yield the numbers that are written in groups, also where another number precedes or follows one."""
    for match in _GROUPED_NUMBER.findall(tokens_text) if _DIGIT.search(tokens_text) else ():
        groups = match.split(" ")
        for start in range(len(groups)):
            for end in range(start + 1, min(start + _MAX_GROUPS, len(groups)) + 1):
                yield _remove_group_separators("".join(groups[start:end]))
