"""The `anthropic` client: Anthropic, Bedrock, Vertex AI and Foundry."""

from aether._integrations.clients.patches import ClientPatches
from aether.normalization.model_apis import anthropic_messages

_patches = ClientPatches("anthropic", {"/v1/messages": anthropic_messages})
install, uninstall = _patches.install, _patches.uninstall
