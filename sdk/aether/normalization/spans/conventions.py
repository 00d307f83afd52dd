"""The span attributes of each instrumentation library. Every tuple is in order of precedence.

`gen_ai.` is OpenTelemetry's own convention, `llm.`, `tool.`, `input.` and `output.` are OpenInference,
`traceloop.` is OpenLLMetry, and `ai.` is the Vercel AI SDK. `aether.` sets a field explicitly.
"""

STEP_KINDS = {
    "aether.kind": {
        kind: kind for kind in ("llm", "tool", "retrieval", "handoff", "guardrail", "system", "other")
    },
    "openinference.span.kind": {
        "llm": "llm",
        "embedding": "llm",
        "tool": "tool",
        "retriever": "retrieval",
        "reranker": "retrieval",
        "guardrail": "guardrail",
        "agent": "other",
        "chain": "other",
    },
    "gen_ai.operation.name": {
        "chat": "llm",
        "text_completion": "llm",
        "generate_content": "llm",
        "embeddings": "llm",
        "execute_tool": "tool",
        "retrieval": "retrieval",
        "rerank": "retrieval",
        "handoff": "handoff",
        "agent_handoff": "handoff",
        "create_agent": "other",
        "invoke_agent": "other",
        "invoke_workflow": "other",
    },
    "traceloop.span.kind": {
        "tool": "tool",
        "handoff": "handoff",
        "agent": "other",
        "task": "other",
        "workflow": "other",
    },
    "llm.request.type": {"chat": "llm", "completion": "llm", "embedding": "llm", "rerank": "retrieval"},
    # These Vercel spans are wrappers. Its other spans that have a model attribute are the model calls.
    "ai.operationId": {
        "ai.toolcall": "tool",
        "ai.generatetext": "other",
        "ai.streamtext": "other",
        "ai.generateobject": "other",
        "ai.streamobject": "other",
        "ai.embed": "other",
        "ai.embedmany": "other",
        "ai.rerank": "other",
        "ai.rerank.dorerank": "retrieval",
    },
    "langsmith.span.kind": {"llm": "llm", "embedding": "llm", "tool": "tool", "retriever": "retrieval"},
    "mcp.method.name": {"tools/call": "tool"},
    **{
        attribute: dict.fromkeys(
            ("chroma", "lancedb", "milvus", "pinecone", "qdrant", "weaviate"), "retrieval"
        )
        for attribute in ("db.system.name", "db.system")
    },
}
"""Attribute name -> lowercase value -> step kind. A span with no match is `llm` if it has a model."""

STEP_FIELDS = {
    "prompt_name": ("aether.prompt_name", "gen_ai.prompt.name", "traceloop.prompt.key"),
    "prompt_version": (
        "aether.prompt_version",
        "gen_ai.prompt.version",
        "llm.prompt_template.version",
        "traceloop.prompt.version",
    ),
    "decision_name": ("aether.decision_name",),
    "decision_value": ("aether.decision_value",),
    "selected_action": ("aether.selected_action",),
    "event_id": ("aether.event_id",),
}
RESPONSE_MODEL = ("gen_ai.response.model", "ai.response.model")
MODEL = (
    *RESPONSE_MODEL,
    "llm.model_name",
    "gen_ai.request.model",
    "ai.model.id",
    "embedding.model_name",
    "llm.request.model_name",
)
PROVIDER = ("gen_ai.provider.name", "llm.provider", "gen_ai.system", "llm.system", "ai.model.provider")
SERVICE_TIER = tuple(
    f"{namespace}.{direction}.service_tier"
    for direction in ("response", "request")
    for namespace in ("gen_ai", "openai", "gen_ai.openai", "anthropic")
)
PROMPT_TEXT = ("gen_ai.system_instructions", "llm.prompt_template.template", "traceloop.prompt.template")

TOKENS = {
    "input_tokens": (
        "gen_ai.usage.input_tokens",
        "gen_ai.usage.prompt_tokens",
        "llm.token_count.prompt",
        "ai.usage.inputTokens",
        "ai.usage.promptTokens",
        "ai.usage.tokens",
    ),
    "output_tokens": (
        "gen_ai.usage.output_tokens",
        "gen_ai.usage.completion_tokens",
        "llm.token_count.completion",
        "ai.usage.outputTokens",
        "ai.usage.completionTokens",
    ),
    "cached_input_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read",
        "ai.usage.inputTokenDetails.cacheReadTokens",
        "ai.usage.cachedInputTokens",
        "gen_ai.usage.details.cache_read_tokens",
        "gen_ai.usage.details.cache_read_input_tokens",
        "gen_ai.usage.input_tokens.cached",
        "llm.token_count.prompt_details.cache_input",
    ),
    "cache_write_tokens": (
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_write.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "gen_ai.usage.cache_write_input_tokens",
        "llm.token_count.prompt_details.cache_write",
        "ai.usage.inputTokenDetails.cacheWriteTokens",
        "gen_ai.usage.details.cache_write_tokens",
        "gen_ai.usage.details.cache_creation_input_tokens",
        "gen_ai.usage.input_tokens.cache_write",
    ),
    "cache_write_1h_tokens": ("anthropic.usage.cache_creation.ephemeral_1h_input_tokens",),
    "reasoning_tokens": (
        "gen_ai.usage.reasoning.output_tokens",
        "gen_ai.usage.reasoning_tokens",
        "gen_ai.usage.details.reasoning_tokens",
        "gen_ai.usage.details.thoughts_tokens",
        "gen_ai.usage.output_tokens.reasoning",
        "llm.token_count.completion_details.reasoning",
        "llm.usage.reasoning_tokens",
        "ai.usage.outputTokenDetails.reasoningTokens",
        "ai.usage.reasoningTokens",
    ),
    "input_audio_tokens": (
        "gen_ai.usage.audio.input_tokens",
        "gen_ai.usage.details.input_audio_tokens",
        "llm.token_count.prompt_details.audio",
    ),
    "output_audio_tokens": (
        "gen_ai.usage.audio.output_tokens",
        "gen_ai.usage.details.output_audio_tokens",
        "llm.token_count.completion_details.audio",
    ),
}
TOTAL_TOKENS = (
    "gen_ai.usage.total_tokens",
    "llm.token_count.total",
    "llm.usage.total_tokens",
    "ai.usage.totalTokens",
)
VERCEL_UNCACHED_TOKENS = "ai.usage.inputTokenDetails.noCacheTokens"
COST = ("aether.cost_usd", "gen_ai.usage.cost", "llm.cost.total", "operation.cost")

TOOL_NAME = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
TOOL_SPAN_PREFIXES = ("execute_tool ", "tools/call ")
NON_TOOL_KINDS = {"(merged tools)": "other", "(merged)": "other", "transfer_to_agent": "handoff"}
"""Google ADK records its summary of parallel calls, and its handoff, as tools with these names."""
TOOL_ARGUMENTS = (
    "gen_ai.tool.call.arguments",
    "ai.toolCall.args",
    "ai.toolCall.input",
    "gcp.vertex.agent.tool_call_args",
    "tool_arguments",
)
TOOL_RESULT = (
    "gen_ai.tool.call.result",
    "ai.toolCall.result",
    "ai.toolCall.output",
    "gcp.vertex.agent.tool_response",
    "tool_response",
)
INPUT = (
    "gen_ai.input.messages",
    "input.value",
    "traceloop.entity.input",
    "ai.prompt.messages",
    "ai.prompt",
    "ai.value",
    "ai.values",
    "gen_ai.prompt",
    "gen_ai.retrieval.query.text",
    "gcp.vertex.agent.llm_request",
)
OUTPUT = (
    "gen_ai.output.messages",
    "output.value",
    "traceloop.entity.output",
    "ai.response.text",
    "ai.response.object",
    "ai.response.toolCalls",
    "gen_ai.completion",
    "gen_ai.retrieval.documents",
    "gcp.vertex.agent.llm_response",
    "final_result",
)
INPUT_LISTS = ("gen_ai.prompt.", "llm.input_messages.")
OUTPUT_LISTS = ("gen_ai.completion.", "llm.output_messages.", "retrieval.documents.")
"""Prefixes of lists that are flattened to `prefix.0.field`."""
INPUT_EVENTS = (
    "gen_ai.system.message",
    "gen_ai.user.message",
    "gen_ai.assistant.message",
    "gen_ai.tool.message",
    "gen_ai.content.prompt",
)
OUTPUT_EVENTS = ("gen_ai.choice", "gen_ai.content.completion")
DETAILS_EVENT = "gen_ai.client.inference.operation.details"
"""An event whose attributes are merged into those of its span."""

ERROR_FLAGS = ("is_error", "isError", "tool.is_error", "mcp.tool.result.is_error", "gen_ai.tool.status")
"""The span failed if one of these is `true` or `error`."""
CONTROL_FLOW_STATUSES = {
    "AbortError": "cancelled",
    "ParentCommand": "success",
    "NodeInterrupt": "paused",
    "ApprovalRequired": "paused",
    "CallDeferred": "paused",
}
"""Adds to `aether.normalization.status`, which sees base classes, and where AbortError is grpc's failure."""

TENANT = "aether.tenant_id"
WORKFLOW = "aether.workflow_id"
SERVICE = "service.name"
RUN_FIELDS = {
    "environment": ("aether.environment", "deployment.environment.name", "deployment.environment"),
    "workflow_version": ("aether.workflow_version", "service.version"),
    "agent_name": ("gen_ai.agent.name", "agent.name", "ai.telemetry.functionId", "traceloop.workflow.name"),
    "session_id": (
        "session.id",
        "gen_ai.conversation.id",
        "traceloop.association.properties.session_id",
        "traceloop.association.properties.thread_id",
        "ai.telemetry.metadata.sessionId",
        "langsmith.metadata.session_id",
        "langsmith.metadata.thread_id",
        "langsmith.metadata.conversation_id",
    ),
    "user_id": (
        "user.id",
        "enduser.id",
        "traceloop.association.properties.user_id",
        "ai.telemetry.metadata.userId",
        "langsmith.metadata.user_id",
    ),
}
"""Looked up on the root span, then on the other spans, then on the root span's resource."""
