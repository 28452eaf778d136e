"""MCP servers that a role can name. A preset is shown to the user, who decides whether to switch it on."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain

PRESETS: dict[str, tuple[str, ...]] = {
    "notion": (
        "command: npx",
        'args: [-y, "@notionhq/notion-mcp-server"]',
        'env: {NOTION_TOKEN: "${NOTION_TOKEN}"}',
    ),
    "linear": ("url: https://mcp.linear.app/mcp", 'headers: {Authorization: "Bearer ${LINEAR_API_KEY}"}'),
    "jira": (
        "url: https://mcp.atlassian.com/v1/mcp",
        'headers: {Authorization: "Basic ${ATLASSIAN_BASIC_AUTH}"}  # base64 of email:api_token',
    ),
    "github": ("url: https://api.githubcopilot.com/mcp/", 'headers: {Authorization: "Bearer ${GITHUB_PAT}"}'),
    "slack": ("url: https://mcp.slack.com/mcp", 'headers: {Authorization: "Bearer ${SLACK_USER_TOKEN}"}'),
    "browserbase": (
        "command: npx",
        'args: [-y, "@browserbasehq/mcp-server-browserbase"]',
        "env:",
        '  BROWSERBASE_API_KEY: "${BROWSERBASE_API_KEY}"',
        '  BROWSERBASE_PROJECT_ID: "${BROWSERBASE_PROJECT_ID}"',
        '  GEMINI_API_KEY: "${GEMINI_API_KEY}"',
    ),
    "sentry": (
        "command: npx",
        'args: [-y, "@sentry/mcp-server"]',
        'env: {SENTRY_ACCESS_TOKEN: "${SENTRY_ACCESS_TOKEN}"}',
    ),
}


def snippet(*names: str) -> str:
    """One block for all of them, since a config can hold `mcp_servers` only once."""
    servers = ([f"  {name}:", *(f"    {line}" for line in PRESETS[name])] for name in names)
    return "\n".join(["mcp_servers:", *chain(*servers)])


def how_to_add(missing: Mapping[str, Sequence[str]]) -> str:
    """`missing` gives the roles that name each integration."""
    block = snippet(*missing)
    saves = "\n".join(f"conjure config set {key}" for key in re.findall(r"\$\{(\w+)\}", block))
    lacks = (
        f"{name} is not set up, so {' and '.join(roles)} will work without it."
        for name, roles in missing.items()
    )
    advice = "Add this to the config, under its mcp_servers if it has that already"
    return f"{' '.join(lacks)} {advice}:\n{block}\nThen run:\n{saves}"
