"""An agent's turn on a model: its requests, compaction and routing."""
