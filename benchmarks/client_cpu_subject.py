"""One process of client_cpu.py: plays conversations, and prints the CPU seconds of all its threads.

python client_cpu_subject.py SUBJECT MODEL_URL SINK_URL CONVERSATIONS_FILE whole|stream
"""

import json
import sys
import time
from contextlib import nullcontext
from pathlib import Path

from support.model_agents import ChatAgent, play_conversation


def set_up_plain(sink_url):
    """Each set-up returns a function that opens a conversation's scope, and one that flushes."""
    return nullcontext, lambda: None


def set_up_aether(sink_url):
    import aether

    aether.instrument()
    return lambda: aether.run("support", "benchmark"), lambda: aether.flush(600)


def set_up_openinference(sink_url):
    from openinference.instrumentation.openai import OpenAIInstrumentor
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{sink_url}/v1/traces")))
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    tracer = provider.get_tracer("benchmark")
    return lambda: tracer.start_as_current_span("support"), lambda: provider.force_flush(600_000)


def measure_cpu_seconds(subject, model_url, sink_url, conversations_file, mode):
    """The first conversation is a warm-up, so that no import is measured."""
    open_scope, flush = globals()[f"set_up_{subject}"](sink_url)
    warm_up, *conversations = json.loads(Path(conversations_file).read_bytes())
    for batch in ([warm_up], conversations):
        start_seconds = time.process_time()
        for messages in batch:
            with open_scope():
                play_conversation(ChatAgent, model_url, messages, mode == "stream")
        flush()
    return time.process_time() - start_seconds


if __name__ == "__main__":
    print(measure_cpu_seconds(*sys.argv[1:]))
