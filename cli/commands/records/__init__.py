"""The commands that read a log. Each works alike on a live session, a finished one and an export."""
