"""The Engine: everything that the HTTP API does, in this process."""

from shortlist.engine.engine import Engine
from shortlist.engine.executor import Job

__all__ = ["Engine", "Job"]
