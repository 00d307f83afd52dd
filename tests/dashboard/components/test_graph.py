from aether.wire.facts import GraphEdge
from aether_dashboard.components.graph import quote_dot_string, select_edges, wrap_label


def make_edge(target, run_count, state):
    return GraphEdge.model_construct(source="a", target=target, run_count=run_count, state=state)


def test_edge_limit_retains_infrequent_new_edge():
    edges = [make_edge(f"t{index}", 100 + index, "established") for index in range(99)]
    new_edge = make_edge("wire", 1, "new")
    selected = select_edges([*edges, new_edge], 30)
    assert len(selected) == 30
    assert new_edge in selected
    assert edges[-1] in selected


def test_long_label_wraps_at_separators():
    assert wrap_label("company_directory.find_email_address") == ["company_directory.", "find_email_address"]


def test_dot_string_escapes_quotes_backslashes_and_entities():
    assert quote_dot_string('a\\" URL="x"\n&lt;') == r'"a\\\" URL=\"x\" &amp;lt;"'
