"""Masks secrets in plain text: assignments, known token formats, URLs, SQL and card numbers.

Every regex runs in linear time: none fails after scanning unbounded text that a later attempt scans again.
"""

import re
from collections.abc import Iterator
from hashlib import sha256

from aether._serialization.card_numbers import CARD_CANDIDATE, is_card_number
from aether._serialization.markers import MASKED
from aether._serialization.secret_hints import (
    COOKIE_SCOPE,
    ENVIRONMENT_COMMAND,
    PROSE_SECRET_PREFIX,
    SECRET_OPTION,
    SESSION_COOKIE_NAME,
    may_contain_secret,
)
from aether._serialization.secret_names import (
    MAX_NAME_LENGTH,
    Sensitivity,
    classify_suffix,
    classify_words,
    is_secret_text,
)

# Masking one secret can expose an adjacent one. Text that still changes after this many passes is masked
# entirely.
_MAX_PASSES = 5
_NON_SECRET_VALUES = ("", "none", "null", "true", "false", "bearer", "basic")
SESSION_COOKIE = re.compile(rf"(?:.*[_.-])?{SESSION_COOKIE_NAME}", re.I)

# A doubled quote is SQL's escape for a quote.
_QUOTED = r"""(?P<quote>\\{0,7}["'])(?P<quoted>(?:(?P=quote){2}(?![\s,}])|(?!(?P=quote))(?:\\.|[^\n]))*+)"""
# Punctuation ends an unquoted value only where it starts the next field or closes an enclosing string.
_BARE = (
    r"""(?P<bare>(?:(?:bearer|basic|token) )?[^\s"'\\,&(){}\[\]<>](?:[^\s"'\\,&]"""
    r"""|[,&]{1,9}+(?![\s"'\\{\[]|\Z|[\w.-]{1,40}[=:][^\s=])|["'](?=\w)|\\(?![nrtu"'\\]))*+)"""
)
_VALUE = re.compile(
    r"[ \t*`]{0,9}+(?:[|>][+-]?\r?\n(?P<indent>[ ]++)(?P<block>.*(?:\n(?P=indent).*)*+)"  # YAML block scalar
    r"""|(?<==)(?P<braced>\{(?:[^{}"'\n]|\}\}){1,200}+\}(?=;|\Z)|[({<,&][^\s"'\\(){}<>]++(?!\S))"""
    rf"|(?:[bfrne\[]|\s{{0,40}}+){_QUOTED}|{_BARE})",
    re.I,
)
_CONNECTION_STRING_VALUE = re.compile(r"""(?P<bare>[^\s;"'{\[][^;=\n"\\]{0,200}+)(?=;[\w ]{1,40}=|;\Z)""")
_ENVIRONMENT_NAME = re.compile(r"(?<![^\s\"'])[A-Z][A-Z0-9_]*=\Z")
_ENVIRONMENT_VALUE = re.compile(
    r"""(?P<bare>[^\s"'\\\[](?:(?![,&;][A-Z_]{1,40}=|,(?![^\s"']))[^\s"'\\]|["'](?=\w)|\\(?![nrtu"'\\]))*+)"""
)
_REVERSED_ENTRY = re.compile(r"- value:(?=[^\n]{1,400}+\n[ ]{1,40}+name: [\"']?(?P<name>[\w./-]{1,100}))")
_ASSIGNMENT = re.compile(
    r"""(?<![\w./-])(?P<name>[\w./-]++)(?:\\{0,7}["']\]?|\]|: (?:str|string)(?= ?=))?[ *`]{0,9}+"""
    r"(?:=>|\??=|:)"
)
# `ENV NAME value`, `define('NAME', 'value')`, and SQL's `NAME 'value'`.
_SPACED_ASSIGNMENTS = [
    re.compile(pattern)
    for pattern in (
        rf"\b{ENVIRONMENT_COMMAND}(?P<name>\w{{1,100}}+) (?!=)",
        r"""\(["'](?P<name>[A-Z]{1,40}_[A-Z0-9_]{1,60}+)["'], ?(?=["'](?![A-Z0-9_]{0,100}+["']))""",
        r"""(?<![\w"'])(?P<name>SECRET|[A-Z_]{1,40}_(?:KEY|TOKEN|SECRET|PASSWORD)) (?='\w)""",
    )
]
_YAML_KEY = re.compile(r"\n[ ]*(?:- )?[a-z][\w.-]*:\Z")
_YAML_VALUE = re.compile(
    r"""[ ]++(?P<bare>[^\s"'\[{|>*`](?:(?!,? (?:#|[\w.-]{1,40}[:=]))[^\r\n"\\]){0,200}+)"""
    r"(?=\r?\n|\Z)"
)
_ENTRY = re.compile(
    r"""(?:name|key)[\\"']{0,8}+ ?[:=][ \\"']{0,9}+(?P<name>[\w./-]{1,100}+)"""
    r"""(?:\\[nr]|[\s\\"',]|(?:#|type: |description: )[^\n]{0,200}+\n){1,120}+"""
    r"""value[\\"']{0,8}+ ?[:=]""",
    re.I,
)
_XML_ENTRY = re.compile(r"<name>(?P<name>[\w./-]{1,100}+)</name>\s{0,60}+<value>(?P<bare>[^<]+)", re.I)
_COOKIE_ATTRIBUTE = re.compile(rf"[^{{}}]{{0,400}}?(?:http_?only|same_?site|{COOKIE_SCOPE})", re.I)
_URL_CHARACTER = r"""(?:(?!://)[^\s"]|"(?=\w))"""

# Each pattern is paired with a substring that it requires, because a substring search is much faster.
_INLINE_SECRET_PATTERNS = [
    (substring, re.compile(pattern, re.I))
    for substring, pattern in (
        (": ", r"""(?:authorization|cookie):[ ](?P<bare>(?:digest [^\r\n]|[\w.-]{1,99}=)[^\r\n"'\\]*)"""),
        ("=", r"(?:[?&](?:key|sig|signature)|x-(?:amz|goog)-signature)=(?P<bare>[\w%+/=-]{20,})"),
        (
            ",",
            r"""[(\[]b?["'](?:(?:proxy-)?authorization|(?:set-)?cookie|api-key"""
            rf"""|x-[\w-]{{0,40}}(?:key|token|secret))["'],[ ]?b?{_QUOTED}""",
        ),
        (" ", rf"{PROSE_SECRET_PREFIX}[*`]{{0,3}}+(?:{_QUOTED}|(?=\S{{0,40}}\d){_BARE})"),
        ("--", rf"{SECRET_OPTION}[ ](?:{_QUOTED}|{_BARE})"),
        (
            "curl ",
            r"""\bcurl [^\n]{0,300}?(?<= )(?:-u ?|--user[ =])\\?["']?[^\s:"']{1,100}:(?P<bare>[^\s"'\\]+)""",
        ),
        ("mysql", rf"\bmysql\w{{0,9}} (?:[^\n]{{0,200}}? )??(?-i:-p)(?:{_QUOTED}|{_BARE})"),
        ("redis-cli ", rf"\bredis-cli (?:[^\n]{{0,200}}? )??-a (?:{_QUOTED}|{_BARE})"),
        ("docker login ", rf"\bdocker login (?:[^\n]{{0,200}}? )??-p (?:{_QUOTED}|{_BARE})"),
        ("requirepass ", rf"(?m:^|(?<=--))requirepass (?:{_QUOTED}|{_BARE})"),
        ("machine ", rf"\bmachine \S{{1,200}}+ login \S{{1,200}}+ password {_BARE}"),  # .netrc
        ("sshpass ", rf"\bsshpass -p ?(?:{_QUOTED}|{_BARE})"),
        (
            "password",
            r"""(?<!["'])\bpassword(?: for [^\s=]{1,100} ?= ?(?:password\()?|\(|\s{1,20}+[en]?)"""
            rf"""(?=\\{{0,7}}["'][^\s,:;)}}\]]){_QUOTED}""",
        ),
        (
            "password",
            rf"\b(?:create|alter) (?:user|role) [^;]{{1,200}}?\spassword\s{{1,20}}+[en]?(?='){_QUOTED}",
        ),
        ("password", r"\bpassword\s{1,20}+(?P<tag>\$\w{0,20}\$)(?P<bare>(?:(?!(?P=tag)).)*+)"),
        (
            "identified ",
            r"(?:(?-i:IDENTIFIED)|(?:\b(?:user|exists) [^\s@]{1,100}+|@\S{1,100}+)\s{1,20}+identified)"
            rf" (?:with \w{{1,40}} )?(?:by|as) (?!password\b)(?:{_QUOTED}|(?=\S{{0,40}}[\d;]){_BARE})",
        ),
        ("cv", r"\bcv[vc]2?(?: code| number)?(?: is| was)?[ #]{1,2}(?P<bare>\d{3,4})\b"),
        ("security code", r"security code(?: is| was|:)? (?P<bare>\d{3,4})\b"),
        ("@", r"(?<![\w.-])[\w.-]++:(?!//)(?P<bare>\S{1,200}?)@(?:tcp|unix)\("),  # Go's MySQL DSN
        ("jdbc:oracle:", r"jdbc:oracle:\w{1,9}:\w{1,100}/(?P<bare>\S{1,200})@"),
    )
]
_XML_ELEMENT = re.compile(r"<(?P<name>[\w.:-]{1,100}+)>(?P<bare>[^<]+)")
# The password ends at the last `@` before the query string or, if there is none, at the last `@`.
_URL_PASSWORD = re.compile(
    rf"""://(?P<user>[^\s/:"\[]*+):(?P<bare>(?:(?![?&]\w{{1,40}}=){_URL_CHARACTER})+|{_URL_CHARACTER}+)@"""
)
_PORT_AND_PATH = re.compile(r"\d{1,5}[/?#,)'\\]")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY.*?(?:-----END [A-Z ]{1,40}-----|\Z)", re.S)
_TOKEN = re.compile(
    r"(?=[\w.~+/-]{3})(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9][0-9A-F]))(?:"
    r"(?P<ambiguous>(?:sk|xai|glpat|pypi|pplx|tvly|nvapi|GOCSPX)-[\w-]{20,}|(?<=[Bb]earer )[\w.~+/-]{12,}=*)"
    r"|(?<=Basic )(?P<basic>[A-Za-z0-9+/]{14,}=*)"
    r"|[sr]k_(?:live|test)_\w{10,}|(?:gh[pousr]|gsk|hf|npm|aek|sbp|r8|shpat)_[A-Za-z0-9]{30,}"
    r"|github_pat_\w{20,}|(?:lsv2|pcsk)_\w{30,}|whsec_[\w+/]{30,}=*"
    r"|(?:ya29|SG)\.[\w-]{20,}(?:\.[\w-]+)*"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{30,}|x(?:ox[a-z]|app)-[\w-]{10,}|sb_secret_[\w-]{16,}"
    r"|(?<![_-])eyJ[\w-]{8,}+\.[\w-]{2,}+\.[\w.-]*|(?<=hooks\.slack\.com/services/)[\w/]{20,})",
    re.A,
)
_HIGH_ENTROPY = re.compile(r"[a-z][A-Z]|[A-Za-z0-9]{20}|\d[A-Za-z]+\d")


def mask_plain_text(text: str, mask_cards: bool = True) -> str:
    for _ in range(_MAX_PASSES):
        previous_text, text = text, _TOKEN.sub(_replace_token_match, _PRIVATE_KEY.sub(MASKED, text))
        text = _URL_PASSWORD.sub(_replace_url_match, text)
        lowercase_text = text.lower()
        for substring, pattern in _INLINE_SECRET_PATTERNS:
            if substring in lowercase_text:
                text = pattern.sub(_replace_value_match, text)
        text = _XML_ELEMENT.sub(_replace_xml_match, _XML_ENTRY.sub(_replace_xml_match, text))
        for pattern in _SPACED_ASSIGNMENTS:
            text = _mask_values(text, _find_named_values(pattern, text))
        if "=" in text or ":" in text:
            text = _mask_values(text, _find_entry_values(text))
            text = _mask_values(text, _find_named_values(_REVERSED_ENTRY, text))
            text = _mask_values(text, _find_assigned_values(text))
        if mask_cards:
            text = CARD_CANDIDATE.sub(_replace_card_match, text)
        if text == previous_text:
            return text
    return MASKED


def mask_tokens_with_digest(text: str) -> str:
    """Mask tokens with a digest suffix. A token has too much entropy to be recovered from its digest."""
    return _TOKEN.sub(
        lambda match: _replace_token_match(match, "#" + sha256(match[0].encode()).hexdigest()[:12]), text
    )


def _classify_name(name: str) -> Sensitivity | None:
    name = name[-MAX_NAME_LENGTH:]
    return classify_suffix(name) or classify_words(name)


def _find_assigned_values(text: str) -> Iterator[tuple[int, Sensitivity]]:
    """Yield the offset of each value in `name=value` or `name: value` whose name is sensitive."""
    for match in _ASSIGNMENT.finditer(text):
        name, name_end = match["name"][-MAX_NAME_LENGTH:], match.end("name")
        # The preceding text is included for names of several words, such as `API key`.
        label = " " + text[max(name_end - 40, 0) : name_end]
        has_hint = may_contain_secret(f"{label}=".encode(errors="replace"))
        if sensitivity := (has_hint and classify_suffix(label)) or classify_words(name):
            yield match.end(), sensitivity


def _find_entry_values(text: str) -> Iterator[tuple[int, Sensitivity]]:
    """Yield the offset of each secret value in a `name: ..., value: ...` entry, as in Kubernetes YAML."""
    for match in _ENTRY.finditer(text):
        if SESSION_COOKIE.fullmatch(match["name"]) or _COOKIE_ATTRIBUTE.match(text, match.end()):
            yield match.end(), Sensitivity.ALWAYS
        elif sensitivity := _classify_name(match["name"]):
            yield match.end(), sensitivity


def _find_named_values(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, Sensitivity]]:
    """Yield the end offset of each match of `pattern` whose group `name` is sensitive."""
    for match in pattern.finditer(text):
        if sensitivity := _classify_name(match["name"]):
            yield match.end(), sensitivity


def _mask_values(text: str, value_offsets: Iterator[tuple[int, Sensitivity]]) -> str:
    parts, copied_end = [], 0
    for offset, sensitivity in value_offsets:
        if offset < copied_end:
            continue
        # A value that may be kept is read only up to a limit, or nested names would each read it again.
        if not (match := _match_value(text, offset, offset + 300)):
            continue
        value = match[_get_value_group(match)]
        if _is_maskable(value) and is_secret_text(value.rstrip(")]}.;"), sensitivity):
            match = _match_value(text, offset, len(text)) or match
            start, end = match.span(_get_value_group(match))
            parts += [text[copied_end:start], MASKED]
            copied_end = end
    return "".join(parts) + text[copied_end:]


def _match_value(text: str, start: int, end: int) -> re.Match[str] | None:
    """A value ends at `;` in a connection string, whitespace in a variable, and a line break in YAML."""
    label, match = text[max(start - 60, 0) : start], None
    if label.lower().endswith(("password=", "pwd=")):
        match = _CONNECTION_STRING_VALUE.match(text, start, end)
    if not match and _ENVIRONMENT_NAME.search(label):
        match = _ENVIRONMENT_VALUE.match(text, start, end)
    if not match and _YAML_KEY.search(label if start > len(label) else f"\n{label}"):
        match = _YAML_VALUE.match(text, start, end)
    return match or _VALUE.match(text, start, end)


def _get_value_group(match: re.Match[str]) -> str:
    groups = match.groupdict()
    return next(name for name in ("quoted", "block", "braced", "bare") if groups.get(name) is not None)


def _is_maskable(value: str) -> bool:
    return value.lower() not in _NON_SECRET_VALUES and not value.startswith(MASKED)


def _replace_token_match(match: re.Match[str], suffix: str = "") -> str:
    """Mask a matched token, unless it is prose such as `sk-learn-pipeline` or `Basic responsibilities`."""
    token = match[0]
    if match["ambiguous"] and not _HIGH_ENTROPY.search(token):
        return token
    if match["basic"] and (len(token) % 4 or token[1:].islower()):
        return token
    return MASKED + suffix


def _replace_value_match(match: re.Match[str]) -> str:
    group = _get_value_group(match)
    if not _is_maskable(match[group]):
        return match[0]
    start, end = match.span(group)
    return match.string[match.start() : start] + MASKED + match.string[end : match.end()]


def _replace_url_match(match: re.Match[str]) -> str:
    """Mask a URL's password, unless it is a port and a path, as in `https://example.com:8080/a@b`."""
    if _PORT_AND_PATH.match(match["bare"]):
        is_web_url = match.string.endswith(("http", "https", "ws", "wss"), 0, match.start())
        if is_web_url or "." in match["user"] or "=" in match["bare"]:
            return match[0]
    return _replace_value_match(match)


def _replace_xml_match(match: re.Match[str]) -> str:
    sensitivity = _classify_name(match["name"])
    is_secret = sensitivity and is_secret_text(match["bare"].strip(), sensitivity)
    return _replace_value_match(match) if is_secret else match[0]


def _replace_card_match(match: re.Match[str]) -> str:
    label = match.string[max(match.start() - 40, 0) : match.start()]
    return MASKED if is_card_number(match[0], label) else match[0]
