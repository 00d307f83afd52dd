"""Decides from a name, such as an object key or a variable, whether its value is a secret."""

import re
from enum import Enum, auto
from functools import lru_cache

from aether._serialization.secret_hints import (
    AUTH_NAME,
    KEY_QUALIFIERS,
    SECRET_PHRASE,
    build_secret_name_pattern,
    may_contain_secret,
)

MAX_NAME_LENGTH = 100
"""Only this many characters at the end of a name are examined."""


class Sensitivity(Enum):
    """Which values under a name are secrets."""

    ALWAYS = auto()
    STRINGS = auto()
    """A number is a count."""
    UNLESS_ASSET = auto()
    """Strings, except the symbol or address of a crypto asset, as in `token="USDC"`."""
    IF_RANDOM = auto()
    """Only a string that looks generated, since most `*_key` values are identifiers."""


# Exclude false positives: prior_authorization is an insurance term, and page_token is a cursor.
_NON_SECRET_TOKEN_PREFIXES = "page|next|stop|eos|bos|pad|first|last|per|max|sync"
_SUFFIX_PATTERN = build_secret_name_pattern(
    before_authorization=r"(?:(?<![a-z_])(?<!prior.)(?<!pre-)|(?<=http_)|(?<=proxy_))",
    after_token="".join(
        f"(?<!{word}token)(?<!{word}.token)" for word in _NON_SECRET_TOKEN_PREFIXES.split("|")
    ),
)
_SECRET_SUFFIX = re.compile(rf"(?:{_SUFFIX_PATTERN}|\A{AUTH_NAME})\Z", re.I)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")

# These patterns match a name's words, in lowercase and joined by spaces.
_CREDENTIAL_TOKEN = re.compile(
    r"(?:access|auth|api|refresh|bearer|session|[cx]srf|bot|secret|reset|security|otp|\bid"
    r"|github|gitlab|slack|npm|pypi|vault|hf|telegram|discord) ?token"
)
_WORD_RULES = [
    (re.compile(pattern), sensitivity)
    for pattern, sensitivity in (
        (
            r"pass ?(?:word|wd|phrase|code)(?!s?less)|secret(?!ar|ion|e\b|ed\b|ly|ive|or)|credentials?\b"
            rf"|\b(?:pwd|jwt|cv[vc](?: number)?|security code|card verification)\b"
            rf"|(?:\b(?:{KEY_QUALIFIERS})|api) ?key"
            r"(?!word|board|space)|sess(?:ion)?id\b|\bnet session id\b|\bconnect sid\b"
            rf"|\b{SECRET_PHRASE}\b",
            Sensitivity.ALWAYS,
        ),
        (rf"{_CREDENTIAL_TOKEN.pattern}|cookies?\b|^authorization\b", Sensitivity.STRINGS),
        (
            "token\\b" + "".join(f"(?<!{word} token)" for word in _NON_SECRET_TOKEN_PREFIXES.split("|")),
            Sensitivity.UNLESS_ASSET,
        ),
    )
]
_KEY_OR_PASS = re.compile(r"(\w+)(?: \d+)? (key|pass)\b")
# After a secret word, these name a property of the secret and not the secret: `password_length`.
_PROPERTY_WORD_LIST = """
    id ids name names type types kind count counts length len size limit limits usage used budget cost price
    amount balance total rate ratio url uri endpoint path file dir ref arn version status state policy rules
    required enabled valid expired expiry expires expiration ttl timeout lifetime age at date time days
    seconds ms changed updated created attempts strength score format field label prompt description message
    error reason method mode provider source scope scopes issuer audience algorithm owner domain consent
    banner address symbol decimals pair in out index result check question manager tool santa flavor details
    number py js ts txt md yaml yml
"""
_PROPERTY_WORDS = frozenset(_PROPERTY_WORD_LIST.split())
_NON_SECRET_QUALIFIER_LIST = """
    idempotency cache sort partition primary foreign public publishable object s bucket file row range hash
    group routing dedup dedupe lookup unique index issue project workflow parent item record message event
    translation config metadata state output input lock shard evaluated start next boarding first second
    agent crew task
"""
_NON_SECRET_QUALIFIERS = frozenset(_NON_SECRET_QUALIFIER_LIST.split())

_ASSET = re.compile(
    r"\$?(?:[a-z]{0,3}|1)[A-Z]{2,6}[a-z\d]?(?:\.e)?|0x[0-9a-fA-F]{40}"
    r"|(?i:usd[ct]|w?(?:eth|btc|sol)|dai|bnb|xrp|matic|doge|bitcoin|ether(?:eum)?|solana|tether"
    r"|link|uni|aave|arb|op|ada|dot|avax|shib|pepe|bonk|ltc|trx|ton|sui|atom|mkr|crv|steth|pyusd|busd)"
    r"|[A-Z]{2,6}[-/](?:USD[CT]?|EUR|BTC|ETH)|[A-Z]{2,8}COIN"
)
_RANDOM_TEXT = re.compile(r"(?=.*(?:\d[A-Za-z]+\d|[a-z][A-Z]+\d))(?=.*[A-Za-z0-9]{16})[\w+/=.-]{16,}")
_MAX_RANDOM_TEXT_LENGTH = 200


@lru_cache(maxsize=4096)
def classify_suffix(name: str) -> Sensitivity | None:
    """Classify a name that ends with a secret word, such as `db_password`."""
    if not (match := _SECRET_SUFFIX.search(name[-40:])):
        return None
    suffix = match[0].lower()
    if "token" in suffix:
        is_credential = _CREDENTIAL_TOKEN.search(_join_words(name))
        return Sensitivity.STRINGS if is_credential else Sensitivity.UNLESS_ASSET
    return Sensitivity.STRINGS if "cookie" in suffix else Sensitivity.ALWAYS


@lru_cache(maxsize=4096)
def classify_words(name: str) -> Sensitivity | None:
    """Classify a name that has a secret word in any position, such as `OPENAI_API_KEY_DEV`."""
    if not may_contain_secret(f'{name}"'.encode(errors="replace")):
        return None
    words = _join_words(name)
    for pattern, sensitivity in _WORD_RULES:
        if any(_names_secret_itself(match) for match in pattern.finditer(words)):
            return sensitivity
    for match in _KEY_OR_PASS.finditer(words):
        if match[1] not in _NON_SECRET_QUALIFIERS and _names_secret_itself(match):
            if name.isupper():  # An environment variable.
                return Sensitivity.STRINGS
            return Sensitivity.IF_RANDOM if match[2] == "key" else None
    return None


def is_secret_text(text: str, sensitivity: Sensitivity) -> bool:
    if sensitivity is Sensitivity.IF_RANDOM:
        return bool(_RANDOM_TEXT.fullmatch(text[:_MAX_RANDOM_TEXT_LENGTH]))
    return bool(text) and not (sensitivity is Sensitivity.UNLESS_ASSET and _ASSET.fullmatch(text))


def _join_words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _names_secret_itself(match: re.Match[str]) -> bool:
    return _PROPERTY_WORDS.isdisjoint(match.string[match.end() :].split())
