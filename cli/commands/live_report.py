"""What `conjure check --live` prints: its cost first, then a table to paste into a bug report."""

from typing import Any

from attrs import asdict

from conjure.cli.commands.live_check import models_to_try, most_cost, try_model, versions
from conjure.cli.common.output import note, say
from conjure.interpreters.config.model import Config
from conjure.kernel.models import NANO, dollars
from conjure.kernel.spec import Settings
from conjure.projections.costs import cost_text
from conjure.projections.text import count
from conjure.support.errors import ConfigError


def report_live(config: Config, settings: Settings, *, as_json: bool) -> dict[str, Any]:
    if not (models := models_to_try(config, settings)):
        raise ConfigError(
            "--live calls the models under llms, and this config has no real one there. Add one."
        )
    most = -(-sum(map(most_cost, models)) // (NANO // 100)) * (NANO // 100)
    unpriced = [model.id for model in models if not model.rates]
    besides = f", besides a few thousand tokens on {', '.join(unpriced)} (unpriced)" if unpriced else ""
    note(f"Calling {count(len(models), 'model')}. This costs at most {dollars(most)}{besides}.")
    show = (lambda line: None) if as_json else say
    show("\n| Model | Check | Result | Detail |\n|---|---|---|---|")
    findings: list[dict[str, Any]] = []
    accounts = []
    for model in models:
        found, account = try_model(config, model)
        for one in found:
            cells = (one.model, one.check, "ok" if one.ok else "FAILED", one.detail)
            show(f"| {' | '.join(map(_cell, cells))} |")
        findings += map(asdict, found)
        accounts.append(account)
    total, estimated, unknown = (
        sum(getattr(a, name) for a in accounts) for name in ("total", "estimated", "unpriced")
    )
    show(f"\n{versions()}. Cost: {cost_text(total, estimated, unknown)}.")
    return {"live": findings, "versions": versions(), "cost_usd": None if unknown else total / NANO}


def _cell(text: str) -> str:
    """A server's words stay text in Markdown."""
    return "".join(f"\\{char}" if char in "\\|<[`*" else char for char in text)
