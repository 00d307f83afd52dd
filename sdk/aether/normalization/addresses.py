"""Finds e-mail and web addresses in text."""

import re

HOST_ADDRESS = re.compile(r"(?:(?<![\w.+-])[\w.+-]+@|https?://|www\.)[\w-]+(?:\.[\w-]+)+")
"""An e-mail address, or a URL up to the end of its host."""
FULL_ADDRESS = re.compile(rf"{HOST_ADDRESS.pattern}(?:/[\w./%~-]*\w)?")
"""The same with the URL's path."""

_MAX_SCANNED_LENGTH = 20_000


def find_addresses(text: str, pattern: re.Pattern[str]) -> list[str]:
    if "@" not in text and "://" not in text and "www." not in text:
        return []
    return pattern.findall(text, 0, _MAX_SCANNED_LENGTH)


def remove_url_prefix(text: str) -> str:
    return text.removeprefix("https://").removeprefix("http://").removeprefix("www.")
