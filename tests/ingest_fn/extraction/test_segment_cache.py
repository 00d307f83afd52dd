from aether.normalization.messages import Message
from aether_ingest.extraction.segment_cache import SegmentCache
from aether_ingest.extraction.text_index import build_text_index


def create_cache(max_bytes):
    built_texts = []

    def build_segment(texts):
        built_texts.append(texts)
        return "+".join(texts)

    return SegmentCache(build_segment, max_bytes), built_texts


def test_segment_is_reused_only_for_the_same_tenant_and_texts():
    cache, built_texts = create_cache(100_000)
    requests = [("a", ["x", "y"]), ("a", ["x", "y"]), ("b", ["x", "y"]), ("a", ["xy"])]
    assert [cache.get_segment(*request) for request in requests] == ["x+y", "x+y", "x+y", "xy"]
    assert built_texts == [["x", "y"], ["x", "y"], ["xy"]]


def test_cache_is_cleared_past_its_size_limit():
    cache, built_texts = create_cache(5_000)
    for text in ("x", "y" * 5_000, "x"):
        cache.get_segment("a", [text])
    assert built_texts.count(["x"]) == 2


def test_cached_index_equals_the_uncached_one():
    transcript = []
    for turn in range(4):
        transcript += [Message("user", f"Where is order {turn}?"), Message("assistant", f"In depot {turn}.")]
        index = build_text_index(transcript, "tenant")
        assert (index, len(index["segments"])) == (build_text_index(transcript), turn + 1)
