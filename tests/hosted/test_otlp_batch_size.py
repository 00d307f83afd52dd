"""A stock exporter's batches of long conversations are accepted."""

import base64
import os
import subprocess
import sys

from aether_dashboard.components.onboarding import OTLP_SNIPPET
from support import ROOT
from support.deployment import wait_until
from support.stack import start_stack

# 512 spans with 14 kB of text each that barely compresses: over 7 MB, and over 4 MB gzipped.
EXPORTER_SCRIPT = """
import base64, random
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

generator = random.Random(0)
texts = [
    " ".join(base64.b32encode(generator.randbytes(10)).decode().lower() for _ in range(850)) for _ in range(8)
]
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(timeout=90), schedule_delay_millis=60_000))
tracer = provider.get_tracer("test")
for _ in range(16):
    with tracer.start_as_current_span("agent"):
        for index in range(31):
            tracer.start_span("chat", attributes={"input.value": texts[index % 8]}).end()
provider.shutdown()
"""


def test_serve_accepts_a_default_batch(migrated_url, tmp_path):
    credentials = base64.b64encode(b"admin:chosen").decode()
    with start_stack(
        tmp_path / "data", "serve", AETHER_ADMIN_PASSWORD="chosen", AETHER_DATABASE_URL=migrated_url
    ) as stack:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": stack.url,
            "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Basic%20{credentials}",
            "OTEL_SERVICE_NAME": "support",
        }
        result = subprocess.run(
            [sys.executable, "-c", EXPORTER_SCRIPT],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert (result.returncode, result.stderr) == (0, "")
        path = "/workflows/default/support/history"
        wait_until(lambda: len(stack.admin.get(path).json().get("items", [])) == 16)
        assert {run["step_count"] for run in stack.admin.get(path).json()["items"]} == {32}


def test_set_up_snippet_stays_within_the_hosted_limit(api, tenant):
    assert OTLP_SNIPPET in (ROOT / "docs" / "otlp.md").read_text()
    subprocess.run(
        ["sh", "-c", f'{OTLP_SNIPPET}\nexec "$0" -c "$1"', sys.executable, EXPORTER_SCRIPT],
        env=os.environ | api.get_environment(api.create_key("agent", tenant)),
        check=True,
    )
    traces = api.get("/traces/pending", tenant_id=tenant)["items"]
    assert [trace["span_count"] for trace in traces] == [32] * 16
    api.execute_sql("delete from aether.traces where tenant_id = %s", tenant)
