import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aether._serialization.secret_patterns import mask_document
from aether.masking import MASKED, mask_json, may_contain_secret

# Tokens are concatenated at run time, so that secret scanners do not flag this file.
RANDOM_SUFFIX = "Zq7Lm2Xw9Rt4Vb8Nc3Hd6Jf1Gk5Ps0Ya2Ue7W"
TOKENS = [
    *(
        prefix + RANDOM_SUFFIX
        for prefix in ("sk-", "sk-proj-", "sk-ant-api03-", "xai-", "glpat-", "pypi-", "AIza")
    ),
    *(
        prefix + RANDOM_SUFFIX
        for prefix in ("ghp_", "gho_", "github_pat_", "hf_", "npm_", "gsk_", "sb_secret_")
    ),
    *(prefix + RANDOM_SUFFIX for prefix in ("sk_live_", "rk_test_", "xoxb-", "xapp-", "Bearer ")),
    *(prefix + RANDOM_SUFFIX for prefix in ("aek_", "whsec_", "lsv2_pt_", "pcsk_", "r8_", "sbp_", "shpat_")),
    *(
        prefix + RANDOM_SUFFIX
        for prefix in ("pplx-", "tvly-", "nvapi-", "GOCSPX-", "https://a.example/b?c=1&sig=")
    ),
    "AKIA" + RANDOM_SUFFIX[:16].upper(),
    f"ya29.{RANDOM_SUFFIX}",
    f"SG.{RANDOM_SUFFIX}.{RANDOM_SUFFIX}",
    f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{RANDOM_SUFFIX}",
    f"Basic {RANDOM_SUFFIX[:24]}",
    f"https://hooks.slack.com/services/T01/B02/{RANDOM_SUFFIX}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{RANDOM_SUFFIX}\n-----END RSA PRIVATE KEY-----",
]


def mask_value(value):
    return json.loads(mask_json(json.dumps(value).encode()))


@pytest.mark.parametrize("token", TOKENS)
def test_known_token_format_is_masked_in_any_position(token):
    containers = [
        token,
        f"use\n{token} now",
        {token: 1},
        json.dumps({"a": [token]}),
        repr({"a": f"\n{token}"}),
    ]
    for container in containers:
        masked = json.dumps(mask_value({"prompt_text": container}))
        assert RANDOM_SUFFIX[:12].lower() not in masked.lower()
        assert MASKED in masked


SENSITIVE_KEYS = """
password db_passwd newPassword password_hash PWD passphrase client_secret SECRET_KEY api_key X-Api-Key
OPENAI_API_KEY apiKey aws_secret_access_key private_key token accessToken refresh_tokens Authorization
proxy-authorization http.request.header.authorization Set-Cookie credentials auth DB_PASS passcode jwt
auth_header basic_auth X-Auth authorization_header OPENAI_KEY api_key_2 private_key_pem
secret_key_base credentials_json SUPABASE_SERVICE_ROLE_KEY AETHER_MONITORING_SHAPES_KEY serviceRoleKey
"""


@pytest.mark.parametrize("name", [*SENSITIVE_KEYS.split(), "password\uff12", "api_key_\u0662"])
def test_value_under_a_sensitive_key_is_masked(name):
    encoded = json.dumps({"a": [{name: "hunter2", "b": "kept"}]}, ensure_ascii=False).encode()
    assert json.loads(mask_json(encoded)) == {"a": [{name: MASKED, "b": "kept"}]}


@pytest.mark.parametrize(
    "value",
    [
        ["Authorization", "hunter2"],
        [["accept", "*/*"], ["password", "hunter2"]],
        {"name": "X-Api-Key", "value": "hunter2"},
        {"key": "DB_PASSWORD", "value": {"stringValue": "hunter2"}},
        {"credentials": {"user": {"login": ["hunter2"]}}},
        json.dumps({"body": json.dumps({"password": "a hunter2"})}),
        'cut off: {"password": "a \\" hunter2',
        'log: "{\\"password\\": \\"a hunter2\\"}"',
        "Config(api_key='a hunter2')",
        "Headers([(b'x-api-key', b'hunter2')])",
        "GET /a?token=hunter2&b=1",
        "export DB_PASSWORD=hunter2",
        "os.environ['API_KEY'] = 'hunter2'",
        "sent Authorization: Token hunter2",
        "Cookie: a=b; session=hunter2",
        "postgres://app:p@hunter2@db/x",
        "my password is hunter2, thanks",
        "I set the password to **'hunter2'**",
        "**API key:** `hunter2`",
        "mysql --password hunter2",
        ["mysql", "--password", "hunter2"],
        ["Accept", "*/*", "X-Api-Key", "hunter2"],
        {"Name": "DB_PASSWORD", "Value": "hunter2"},
        "<login><password>hunter2</password></login>",
        'api_key: str = "hunter2"',
        "api_key = f'hunter2'",
        "{'password': ['hunter2']}",
        'wrapped {"password":\n    "hunter2"}',
    ],
)
def test_secret_is_masked_in_pairs_nested_objects_and_text(value):
    masked = mask_value({"metadata": value})
    assert "hunter2" not in json.dumps(masked)
    assert mask_value(masked) == masked


@pytest.mark.parametrize(
    "value",
    [
        {"input_tokens": 12, "max_tokens": 5, "token_count": 3, "token": 7, "tokens": ["a"]},
        {"token_usage": {"model": "m"}, "next_page_token": "abc", "time_to_first_token": "2 s"},
        {"prior_authorization": "approved", "key": "region", "idempotency_key": "k1", "secretary": "yes"},
        {"boarding_pass": "12A", "prior_auth": "approved", "author": "Ann", "token0": "WETH"},
        {"ingredients": ["flour", "cookie", "milk"], "link": "https://example.com/?key=region"},
        {"has_password": True, "password": None, "api_key": ""},
        {"required": ["password", "username"], "candidate_actions": ["reset_password", "escalate"]},
        "task-force-on-climate-related-disclosures and sk-learn-pipeline-for-customer-churn",
        "How do I reset my password? The password is wrong. Basic responsibilities of a bearer instrument.",
        "https://example.com:8080/a@b",
        {"run_id": "0b9f6c1e4f0a4d2b9c3e5a7f8d1b2c3d", "call_id": "call_" + RANDOM_SUFFIX},
    ],
)
def test_counts_ids_names_and_prose_are_not_masked(value):
    encoded = json.dumps({"input_payload": value}).encode()
    assert mask_json(encoded) is encoded


def test_masking_preserves_structure_and_large_integers():
    value = {"credentials": {"user": "u", "pin": 1234, "ok": True}, "n": 2**64 + 1, "text": "é\ud83e"}
    assert mask_value(value) == value | {"credentials": {"user": MASKED, "pin": MASKED, "ok": True}}


def test_numeric_password_is_masked_while_sibling_numbers_are_preserved():
    assert mask_value({"token": {"ttl": 60, "password": 1234}}) == {"token": {"ttl": 60, "password": MASKED}}


def test_json_inside_a_string_stays_json():
    masked = mask_value({"arguments": '{"password": 1234, "to": "x"}'})
    assert json.loads(masked["arguments"]) == {"password": MASKED, "to": "x"}


@pytest.mark.parametrize(
    "text",
    [
        r'{"body":"\u003cpassword\u003ehunter2\u003c/password\u003e"}',
        r'{"url":"https://a.example/b?c=1\u0026key=hunter2hunter2hunter2"}',
        r'{"env":"DB_PASSWORD\u003dhunter2"}',
        r'{"body":"{\u0022api_key\u0022:\u0022hunter2\u0022}"}',
        r'{"dsn":"postgres:\/\/app:hunter2@db\/x"}',
        r'{"password\uff12":"hunter2"}',
    ],
)
def test_embedded_json_with_escaped_punctuation_is_masked(text):
    assert "hunter2" not in mask_value({"steps": [{"output_payload": text}]})["steps"][0]["output_payload"]


def test_an_inline_policy_and_scores_are_never_masked():
    unmasked_fields = {
        "run_id": "r",
        "guardrail_policy": {"function_contracts": {"reset_password": {"required_keys": ["token", "user"]}}},
        "scores": {"leaked_secret": 0.5},
    }
    assert mask_value(unmasked_fields | {"metadata": {"token": "x"}}) == unmasked_fields | {
        "metadata": {"token": MASKED}
    }
    score = {"run_id": "r", "name": "leaked_secret", "value": 1}
    assert mask_value(score) == score


def test_masked_ids_remain_distinct():
    first, second = (mask_value({"session_id": f"sk-{RANDOM_SUFFIX}{n}"})["session_id"] for n in (1, 2))
    assert first != second
    assert first.startswith(MASKED)


@pytest.mark.parametrize(
    "repeated_text", ["sk-", "eyJ-", "://a:", "password", "token='", "\\", "Cookie: a", "('x-", "<token>"]
)
def test_secret_after_a_long_run_of_partial_matches_is_masked(repeated_text):
    text = repeated_text * (300_000 // len(repeated_text)) + "\n\n ghp_" + RANDOM_SUFFIX
    assert RANDOM_SUFFIX not in mask_value([text])[0]


FRAGMENTS = st.sampled_from(
    [*TOKENS, "password", "token", "Cookie", "Bearer", "a1", *"\"'\\:= ,{}[]\n@", "://"]
)
TEXT = st.lists(FRAGMENTS, max_size=8).map("".join)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.recursive(TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)))
def test_masking_is_idempotent(value):
    masked_once = mask_json(json.dumps(value).encode())
    assert mask_json(masked_once) is masked_once


@pytest.mark.parametrize("option", ["-u ann:hunter2", "-sS --user 'ann:hunter2'", '-X POST -u"ann:hunter2"'])
def test_a_password_on_a_curl_command_line_is_masked(option):
    command = f"curl {option} https://a.example/b"
    assert mask_value({"command": command}) == {"command": command.replace("hunter2", MASKED)}


SECRET_LABELS = st.sampled_from(
    [*SENSITIVE_KEYS.split(), "('x-goog-key', ", "--token ", "curl -u a", "password is ", "?key="]
)
SECRET_LIKE_TEXT = st.lists(
    FRAGMENTS
    | SECRET_LABELS
    | st.sampled_from([RANDOM_SUFFIX, "é", "<", ">", "**", " => ", ": str = ", "']"]),
    max_size=6,
).map("".join)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(SECRET_LIKE_TEXT, SECRET_LIKE_TEXT)
def test_hint_scan_has_no_false_negatives(name, text):
    encoded = json.dumps([{name: text}, json.dumps({name: "a"}), [name, "a"]], ensure_ascii=False).encode()
    with patch("aether._serialization.secret_patterns.may_contain_secret", return_value=True):
        expected = mask_document(encoded)
    assert mask_json(encoded) == expected


def test_only_the_time_to_first_token_is_exempt_from_the_hint_for_token_ms():
    """Every streamed model step has that field, and a hint would send its run through the exact rules."""
    assert not may_contain_secret(b'{"time_to_first_token_ms":12.5}')
    for name in (b"ACCESS_TOKEN_MS", b"token_ms", b"test_token_ms", b"token_main", b"token_m"):
        assert may_contain_secret(b'{"%b":"x"}' % name)
