"""The `openai` client: OpenAI, Azure and compatible servers."""

from aether._integrations.clients.patches import ClientPatches
from aether.normalization.model_apis import openai_chat, openai_embeddings, openai_responses

_patches = ClientPatches(
    "openai",
    {"/chat/completions": openai_chat, "/responses": openai_responses, "/embeddings": openai_embeddings},
)
install, uninstall = _patches.install, _patches.uninstall
