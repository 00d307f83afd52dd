from aether_dashboard.components.markup import build_bar, build_tag


def test_content_and_attributes_are_escaped():
    assert build_tag("a", "<b>", ["&", None, False, 0], href='"x') == '<a href="&#34;x">&lt;b&gt;&amp;0</a>'


def test_unknown_value_has_no_bar():
    assert "<i" not in build_bar(None, 5)
    assert "<i" in build_bar(1, 5)
