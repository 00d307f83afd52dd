from aether.wire.monitors import ScorePoint, ScoreTimeline
from aether_dashboard.components.score_charts import OTHER_LABELS, compute_share_rows


def test_label_shares_include_zeros_and_group_the_rarest_labels():
    counts = [(1, "a", 9), (1, "b", 3), (1, None, 50), (2, "c", 2), (2, "d", 4), (2, "e", 1), (2, "f", 1)]
    points = [
        ScorePoint(period=f"2026-04-0{day}T00:00:00Z", label=label, count=count, mean=None)
        for day, label, count in counts
    ]
    rows = compute_share_rows(ScoreTimeline(name="topic", points=points), "day")
    assert [row["Label"] for row in rows] == ["a", "d", "b", "c", OTHER_LABELS] * 2
    assert [row["y"] for row in rows] == [0.75, 0, 0.25, 0, 0, 0, 0.5, 0, 0.25, 0.25]
