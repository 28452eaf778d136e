"""Runs a workflow script in a live session."""
