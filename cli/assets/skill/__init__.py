"""The skill that teaches a coding agent to write workflows, and the files that it is made of."""

from importlib.resources import files


def templates() -> dict[str, str]:
    """By the name that each is installed under. Here they are not .py: CPython cannot compile them."""
    found = sorted(files(__name__).joinpath("templates").iterdir(), key=lambda file: file.name)
    return {
        file.name.replace(".monty", ".py"): file.read_text("utf-8")
        for file in found
        if file.name.endswith(".monty")
    }


def skill_text() -> str:
    """SKILL.md with its templates filled in, so that the one file is enough."""
    sections = [f"### {name}\n\n```python\n{source}```" for name, source in templates().items()]
    text = files(__name__).joinpath("SKILL.md").read_text("utf-8")
    return text.replace("{{templates}}", "\n\n".join(sections))


def command_text() -> str:
    return files(__name__).joinpath("command.md").read_text("utf-8")
