"""Runs a workflow script or a durable function in a live session."""
