"""Size limits, shared by the SDK, which applies them, and the ingest function, which enforces them."""

MAX_BODY_BYTES = 4_000_000
MAX_INFLATED_BYTES = 32_000_000
MAX_BATCH_RECORDS = 1_000
MAX_NESTING = 100
MAX_STEPS = 10_000
MAX_TRACE_IDS = 100
MAX_ID_LENGTH = 200
MAX_NAME_LENGTH = 500
MAX_COMMENT_LENGTH = 10_000
