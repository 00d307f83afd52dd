"""Identifies the provider that serves a model from the address of its API."""

_PROVIDER_BY_DOMAIN = {
    "openai.com": "openai",
    "anthropic.com": "anthropic",
    "azure.com": "azure",
    "amazonaws.com": "aws",
    "api.aws": "aws",
    "googleapis.com": "google",
    "cerebras.ai": "cerebras",
    "deepseek.com": "deepseek",
    "fireworks.ai": "fireworks",
    "groq.com": "groq",
    "mistral.ai": "mistral",
    "openrouter.ai": "openrouter",
    "perplexity.ai": "perplexity",
    "together.ai": "together",
    "together.xyz": "together",
    "x.ai": "x-ai",
}
_OLLAMA_PORT = 11434


def identify_provider(host: str, port: int | None) -> str | None:
    """Return the provider at `host` and `port`, or None for an unknown one, such as a proxy."""
    if port == _OLLAMA_PORT:
        return "ollama"
    domain = ".".join(host.split(".")[-2:])
    if domain == "amazonaws.com" and "bedrock" not in host:  # a user's own load balancer or gateway
        return None
    return _PROVIDER_BY_DOMAIN.get(domain)
