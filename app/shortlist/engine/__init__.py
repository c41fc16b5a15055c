"""The Engine: everything that the HTTP API does, in this process."""

from shortlist.engine.answering import Job
from shortlist.engine.engine import Engine

__all__ = ["Engine", "Job"]
