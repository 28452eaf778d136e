"""The engines that take a whole turn by themselves."""

OUTSIDE_ENGINES = ("claude_agent", "codex", "managed")
