"""The engines that take a whole turn by themselves. Each is declared in interpreters/engines/NAME.py."""

OUTSIDE_ENGINES = ("claude_agent", "codex", "managed")
