"""Tells an agent's trace from the other traces that its service exports, such as health checks."""

import re

from aether.normalization.spans.span import Span

_AGENT_ATTRIBUTE_PREFIXES = (
    *("aether.", "gen_ai.", "openinference.", "llm.", "embedding.", "tool.", "agent.", "traceloop.span."),
    *("ai.", "langsmith.", "mcp.method.", "input.value", "output.value"),
)
_INFRASTRUCTURE_ATTRIBUTE_PREFIXES = (
    *("http.", "url.", "rpc.", "db.", "messaging.", "net.", "network.", "server.", "faas.", "graphql."),
    *("celery.", "asgi.", "next.", "crewai_version", "crew_id"),
)
_INFRASTRUCTURE_SPAN_NAME = re.compile(
    r"(HTTP )?(GET|HEAD|OPTIONS|POST|PUT|PATCH|DELETE|SELECT|INSERT|UPDATE|PING)\b"
    r"|(?i:.{0,100}(health|liveness|readiness|heartbeat))"
)


def is_infrastructure_trace(spans: list[Span]) -> bool:
    """Whether `spans` record a request, query or job, and no span records the work of an agent.

    Spans that follow no convention at all can be those of an agent that was instrumented by hand.
    """
    names = [name for span in spans for name in span["attributes"]]
    if any(name.startswith(_AGENT_ATTRIBUTE_PREFIXES) for name in names) or any(
        span["name"].startswith(("claude_code.", "invoke_agent", "execute_tool")) for span in spans
    ):
        return False
    return any(name.startswith(_INFRASTRUCTURE_ATTRIBUTE_PREFIXES) for name in names) or any(
        _INFRASTRUCTURE_SPAN_NAME.match(span["name"]) for span in spans
    )
