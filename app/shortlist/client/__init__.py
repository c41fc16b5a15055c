"""The HTTP API from Python. It needs only httpx and msgspec, so it imports at once."""

from shortlist.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
