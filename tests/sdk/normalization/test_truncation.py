from aether.normalization.truncation import truncate_fields


def test_fields_within_the_limits_are_not_copied():
    fields = {"name": "plan", "output_payload": {"text": "done"}}
    assert truncate_fields(fields) is fields


def test_only_the_oversized_value_is_truncated():
    fields = truncate_fields({"output_payload": "word " * 100_000, "name": "plan"})
    assert fields["output_payload"].endswith("[truncated] 500000 characters in all")
    assert fields["name"] == "plan"
