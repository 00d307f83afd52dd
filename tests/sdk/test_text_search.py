"""The spans at which a text query matches."""

import pytest

from aether.text_search import find_matches


@pytest.mark.parametrize(
    ("query", "text", "expected"),
    [
        ("refund ORDER", "Order refunded? A refund, per order.", ["Order", "refund", "order"]),
        ('"full refund"', "refund in full, or a Full\nrefund", ["Full\nrefund"]),
        ("“full refund”", "refund in full", []),
        ('"full refund', "refund in full", ["refund", "full"]),
        ("#W2378156", "w2378156, not W23781567", ["w2378156"]),
        ("raj_sanchez_7340", "raj_lee_7340 and raj_sanchez_7340", ["raj_sanchez_7340"]),
        ("1234", "#1234 12345 01234", ["1234"]),
        ("$12.50", "12 items, 50 left, $12.50", ["12.50"]),
        ("cafe strasse", "“Café” 🦆 Straße", ["Café", "Straße"]),
        ("école", "l\u2019e\u0301cole", ["e\u0301cole"]),
        ("60rx9e", "予約\uff16\uff10\uff32\uff38\uff19\uff25です", ["\uff16\uff10\uff32\uff38\uff19\uff25"]),
        ("超时 redis", "连接Redis服务超时，超过时间", ["Redis", "超时"]),
        ("ガス", "カス ｶﾞｽ", ["ｶﾞｽ"]),
        ("คืนเงิน", "ขอคืนเงินครับ", ["คืนเงิน"]),
        ('a "a b" b', "a b", ["a b"]),
        ("(a|b):* \\", "a b", ["a b"]),
        ("!?", "why!?", []),
        ("a", "\ud800a", ["a"]),
    ],
)
def test_find_matches_returns_spans_of_the_original_text(query, text, expected):
    assert [text[start:end] for start, end in find_matches(query, text)] == expected
