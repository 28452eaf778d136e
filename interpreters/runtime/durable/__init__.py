"""Plain async functions whose calls are answered from the log when they run again."""
