"""A fast pre-filter for secrets, and the regex fragments that it shares with the exact rules.

Most documents contain no secret. This scan lets them skip the exact rules, which are slow to compile and run.
"""

from pydantic_core import SchemaValidator

_SEPARATOR = "[_. -]?"
_KEY_PREFIXES = (
    f"api|access|private|signing|encryption|subscription|account|master|service{_SEPARATOR}role|shapes"
    "|openai|anthropic|supabase"
)
AUTH_NAME = f"auth(?:{_SEPARATOR}header)?"
SECRET_OPTION = "--(?:[a-z]{1,20}-){0,2}(?:password|token|(?:api|access|secret|private|ssh)-key|secret)"
PROSE_SECRET_PREFIX = "(?:password|passphrase|(?:api|secret) key) (?:is|was|to):? "
KEY_QUALIFIERS = (
    f"{_KEY_PREFIXES}|role|service|ssh|rsa|gpg|pgp|tls|ssl|aes|hmac|deploy|licen[cs]e|auth|admin|app|client"
    "|consumer|session|decryption|priv|webhook|stripe|sendgrid|twilio|mailgun|aws|azure|gemini|groq|github"
    "|gitlab|slack|mistral|cohere|pinecone|tavily|datadog|gcp|google|firebase|cloudflare"
)
SECRET_PHRASE = (
    "(?:(?:db|smtp|mail|user|admin|redis|root|mysql|postgres|ftp|ssh|proxy|wifi) (?:pass|pw|psk)"
    "|(?:gh|github|gitlab) pat|(?:seed|recovery|mnemonic) phrase|wallet mnemonic|card pin|stripe sk)"
)
ENVIRONMENT_COMMAND = "(?:(?-i:ENV)|setenv|setx|configure set) +"
# Every name that `secret_names.classify_words` accepts contains one of these. `token` excludes `tokens`,
# `token_count`, `token_usage` and `first_token_ms`, which most runs contain.
_SECRET_WORD = (
    r"pass[_./ -]?(?:word|wd|phrase|code)|secret|credential|cookie|authorization"
    r"|(?:\b|[_\d]|\\[nrt])(?:pwd|jwt|cv[vc])|(?-i:Pwd|Jwt|Cv[vc])"
    rf"|{SECRET_PHRASE.replace(' ', '[_./: -]*')}"
    r"|token(?:[_./: -]?(?:[abd-ln-rtv-z0-9]|c[a-np-z]|co[a-tv-z]|u[a-rt-z]|us[b-z_]|us\b|co\b"
    r"|m[a-rt-z0-9_]|m\b|ms\w)|[_./: -]s|(?-i:S[a-z]))"
    r"|(?:^\w{0,3}|(?u:[^_]|(?:[^t]|[^s]t|[^r]st)_))token[_./: -]?ms"
    rf"|\w[_./:-]+key|(?-i:[a-z0-9]Key|[A-Z][_.-]PASS)|(?:{KEY_QUALIFIERS}) ?key|sess(?:ion)?id|connect\.sid"
    r"|security[_. -]?code|card[_. -]?verification"
)
SESSION_COOKIE_NAME = r"(?:sess(?:ion)?(?:[_-]?id)?|sid|[cx]srf|auth_tkt|__(?:secure|host)-[\w.-]+)"
COOKIE_SCOPE = (
    r"""domain[\\"']{0,8}[:=][ \\"']{0,9}[\w.-]{0,99}[\\"']{0,8},[ \\"']{0,9}(?:path|expir|secure)"""
)
CARD_DIGITS = (
    r"[2-6]\d{3}(?:\d{9,15}|(?:(?:[ .-]|  | - )\d{4}){3}|(?:[ -]\d{4}){2}[ -]\d{3}|[ -]\d{6}[ -]\d{4,5})"
)


def build_secret_name_pattern(before_authorization: str = "", after_token: str = "") -> str:
    """Return a regex for the suffix of a key whose value is a secret.

    `before_authorization` and `after_token` are lookaround assertions that exclude false positives. Only
    Python's regex engine supports them, so the hint scan omits them.
    """
    return (
        rf"(?:(?:pass(?:word|wd|phrase|code)s?|pwd)(?:{_SEPARATOR}(?:hash|confirm(?:ation)?|new|old|(?u:\d)))?"
        rf"|(?:db|smtp|mail|user|admin|redis){_SEPARATOR}pass|jwt|basic{_SEPARATOR}auth|x-auth"
        rf"|secret(?:s|{_SEPARATOR}(?:key(?:_base)?|string))?|credentials?|cookies?"
        rf"|(?:{_KEY_PREFIXES}){_SEPARATOR}key(?:s|{_SEPARATOR}(?u:\d))?|(?:api|access|auth|refresh){_SEPARATOR}tokens"
        rf"|{before_authorization}authorization|token{after_token})"
        rf"(?:{_SEPARATOR}(?:header|value|json|pem))?"
    )


# Any text that the exact rules mask matches one of these hints, ignoring case. `(?u:…)` enables Unicode
# matching for a group.
_HINTS = (
    rf"""(?:{build_secret_name_pattern()}|"{AUTH_NAME}|x-[\w-]*key)"""
    rf"""(?:\\*["']|[ *`]*[:=]|>|{_SEPARATOR}\\+u)""",
    rf"""(?:{_SECRET_WORD})[\w./@#$|+<~%^()\[\]-]*(?: [\w()]+){{0,3}}"""
    r"""(?:["'\\>\r\n]|[ *`]*[:=]|[, ]+value| +[en]?[\\"'$#?]|$|(?u:[^\x00-\x7f]))""",
    rf"""name[\\"']* ?[:=][ \\"']*[\w.-]*{SESSION_COOKIE_NAME}\b|http_?only|same_?site""",
    COOKIE_SCOPE,
    rf"(?:^|(?u:[^0-9a-z.])|(?u:[^0-9])\.|\\[nrt]){CARD_DIGITS}\b",
    r"(?:cv[vc]2?|security code)[ a-z#]{0,12}\d{3}|password for ",
    r"password(?: ?\(|\s+['$])|redis-cli |docker login |requirepass | login (?u:[^ ]+) password ",
    # `_SECRET_WORD` does not match a name that ends with `token` or `auth`.
    r"""(?:token|auth)(?:\\+[nr]|[\r\n]|[ ,]+(?:value|#|\?=|['"\\])|</name)""",
    ENVIRONMENT_COMMAND,
    r"identified (?:with \w+ )?(?:by|as) |@(?:tcp|unix)\(|jdbc:oracle:|mysql\w* |sshpass ",
    # Go, Java, .NET and PHP escape punctuation in embedded JSON, which can hide any other hint.
    r"\\(?:u00[2-7]|/)",
    f"{SECRET_OPTION} |{PROSE_SECRET_PREFIX}|private key|sb_secret_",
    r'bearer |(?-i:Basic )[\w+/]{14}|curl |[?&](?:key|sig)=|signature=|://(?u:[^ /:"]*:[^ ]*)@',
    r"(?:sk|xai|glpat|pypi|pplx|tvly|nvapi|gocspx)-[\w-]{20}|x(?:ox[a-z]|app)-|[sr]k_(?:live|test)_",
    r"(?:gh[pousr]|gsk|hf|npm|aek|sbp|r8|shpat|lsv2|pcsk|whsec)_[\w+/]{30}|github_pat_",
    r"(?:ya29|sg)\.[\w-]{20}|akia\w{16}|aiza[\w-]{30}|eyj[\w-]{8}|hooks\.slack",
)
# pydantic's `pattern` uses Rust's regex engine, which scans the input once for any number of hints.
_matches_hint = SchemaValidator({"type": "str", "pattern": f"(?i-u){'|'.join(_HINTS)}"}).isinstance_python


def may_contain_secret(text: bytes) -> bool:
    """Return False only if no exact rule can match `text`, which must be UTF-8."""
    return _matches_hint(text)
