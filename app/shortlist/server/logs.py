"""Logs as JSON lines. They hold request ids, and never a key, a user's id or a history."""

import logging
import sys
import traceback
from datetime import UTC, datetime

from shortlist.api.schema import encode_json
from shortlist.engine.executor import Answered

logger = logging.getLogger("shortlist")
logs_requests = False


class _JsonLines(logging.Formatter):
    """A formatter that writes each record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "worker": record.process,
            "message": record.getMessage().strip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # Not the error's own message, which may quote the request.
            line["error"] = type(error).__name__
            line["trace"] = "".join(traceback.format_tb(error.__traceback__))
        return encode_json(line).decode()


def set_up(with_requests: bool) -> None:
    """Send this process's logs to stderr. A mounted app leaves logging to its host."""
    global logs_requests
    logs_requests = with_requests
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logger.setLevel(logging.INFO)


def log_answer(answered: Answered, seconds: float) -> None:
    query, _, ranked = answered.retrieval
    fields = {
        "request_id": answered.answer.request_id,
        "release": answered.pipeline.view.release.id,
        "scenario": query.request.scenario,
        "items": len(ranked.rows),
        "flags": ranked.flags,
        "took_ms": round(1000 * seconds, 3),
    }
    logger.info("answered", extra={"fields": fields})


def log_failure(request_id: str, status: int, error: Exception) -> None:
    fields = {"request_id": request_id, "status": status}
    if status == 500:
        logger.error("failed", exc_info=error, extra={"fields": fields})
    elif logs_requests:
        logger.info("refused", extra={"fields": fields})
