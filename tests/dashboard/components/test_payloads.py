import pytest

from aether_dashboard.components.payloads import build_value_view, parse_json


def test_truncated_value_reports_omitted_character_count():
    assert "and 6,000 more characters" in build_value_view("x" * 10_000)


def test_invisible_and_bidirectional_characters_are_escaped():
    assert "pay\\u202e001\\udb40\\udc41" in build_value_view({"to": "pay\u202e001\U000e0041"})


def test_parse_json_accepts_byte_order_mark_and_rejects_duplicate_key():
    assert parse_json('\ufeff{"blocked_actions": ["a"]}', "policy") == {"blocked_actions": ["a"]}
    with pytest.raises(ValueError, match="'blocked_actions' appears 2 times"):
        parse_json('{"blocked_actions": ["a"], "blocked_actions": ["b"]}', "policy")
