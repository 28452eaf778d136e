"""The log, one JSON line for each event, and all else that a session stores. See docs/log.md."""
