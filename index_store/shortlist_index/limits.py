"""The limits that files and requests share."""

MAX_ID_BYTES = 512
