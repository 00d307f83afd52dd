import pytest


@pytest.mark.parametrize(
    ("expected_direction", "names"),
    [
        (
            -1,
            [
                "hallucination",
                "Toxicity",
                "error_rate",
                "toolErrors",
                "pii-leak",
                "is_harmful",
                "edit distance",
            ],
        ),
        (1, ["correct", "thumbs", "no_errors", "errorFree", "non-toxic", "harmlessness", "terror", "answer"]),
    ],
)
def test_default_direction_is_inferred_from_the_name(api, expected_direction, names):
    rows = api.execute_sql(
        "select name, aether.get_score_direction(0, name) from unnest(%s::text[]) as name", names
    )
    assert {row["name"]: row["get_score_direction"] for row in rows} == dict.fromkeys(
        names, expected_direction
    )


@pytest.mark.parametrize(
    ("name", "value", "label", "expected_value"),
    [
        ("verdict", None, "PASS", 1),
        ("hallucination", None, "pass", 1),
        ("verdict", None, "fail", 0),
        ("helpful", None, "yes", 1),
        ("hallucination", None, "yes", 0),
        ("tone", None, "curt", None),
        ("toxicity", 0.3, None, -0.3),
    ],
)
def test_oriented_score_is_higher_when_better(api, name, value, label, expected_value):
    rows = api.execute_sql("select aether.orient_score(0, %s, %s, %s) as value", name, value, label)
    assert rows == [{"value": expected_value}]
