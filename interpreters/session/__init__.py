"""The owner of one live session, and what its callers hold."""
