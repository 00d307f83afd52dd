"""The ingest function on Vercel."""

from aether_ingest.hosted import app

__all__ = ["app"]
