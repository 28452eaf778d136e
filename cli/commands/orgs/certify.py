"""`conjure certify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from conjure.cli.common import options as o
from conjure.cli.common.launch import Flags, with_flags
from conjure.cli.common.output import note, say, say_json, say_table
from conjure.cli.common.sessions import find_config, records_in
from conjure.interpreters.config.roles import Staff
from conjure.interpreters.config.secrets import load_env
from conjure.interpreters.config.spelling import spelt, suggest
from conjure.interpreters.orgs import certificates
from conjure.interpreters.orgs import certify as certifying
from conjure.interpreters.runtime.overrides import budget_of
from conjure.interpreters.runtime.settings import build_settings
from conjure.kernel.models import dollars, to_nano
from conjure.projections.text import iso_time
from conjure.support.errors import ConfigError

_STANDARD = certifying.Standard()


def certify(
    path: o.ConfigArg = None,
    role: Annotated[
        str | None, typer.Option("--role", metavar="ROLE", help="By default, every routed role.")
    ] = None,
    threshold: Annotated[
        float, typer.Option(metavar="RATE", help="The pass rate to show, with 95% confidence.")
    ] = _STANDARD.threshold,
    min_samples: Annotated[
        int, typer.Option(metavar="N", min=1, max=100, help="The fewest held-out tasks.")
    ] = _STANDARD.min_samples,
    days: Annotated[float, typer.Option(metavar="N", help="How long a certificate lasts.")] = _STANDARD.days,
    show: Annotated[bool, typer.Option("--list", help="List the certificates and call no model.")] = False,
    budget: o.BudgetOption = None,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """The strong model draws guidance from some of a role's past tasks, and judges the cheap one on the rest.

    No tool fires. Exits 1 if no role is certified.
    """
    config = find_config(path)
    home = records_in(store) if store else config.store_dir
    if show:
        return _list(home, as_json)
    if not (0 < threshold <= 0.97 and 0 < days <= 3650):
        raise ConfigError(
            "--threshold is a rate above 0 and up to 0.97, and --days is above 0 and up to 3650."
        )
    if config.org is None or "cheap" not in config.org.routing:
        advice = "Add `routing: {cheap: NAME, strong: NAME}` under org, with names from llms."
        raise config.error(("org",), f"certifying needs an org with a cheap model. {advice}")
    config = with_flags(config, Flags(budget=budget))
    staff = Staff(config, build_settings(config, load_env()))
    roles = {one["role"]: one for one in staff.roles if "routing" in one["spec"]}
    if role is not None:
        if (name := spelt(role, roles)) is None:
            raise ConfigError(f"The org has no routed role {role!r}. {suggest(role, roles)}")
        roles = {name: roles[name]}
    past = certifying.past_tasks(home, staff.org.name, staff.routing["cheap"])
    standard, left = certifying.Standard(threshold, min_samples, days), budget_of(config)
    results: list[dict[str, Any]] = []
    for name, one in roles.items():
        result = certifying.certify(staff, one, past.get(name, []), standard, home, left)
        left = left and max(left - (result["cost_usd"] or 0), 0.0)
        results.append(_dated(result))
        if not as_json:
            verdict = (
                f"certified until {results[-1]['expires'][:10]}" if result["certified"] else "not certified"
            )
            say(f"{name}: {verdict}. {result['reason']}")
    if as_json:
        say_json(results)
    costs = [result["cost_usd"] for result in results]
    note(f"Cost: {'unpriced' if None in costs else dollars(to_nano(sum(costs)))}.")
    raise typer.Exit(0 if any(result["certified"] for result in results) else 1)


def _dated(row: dict[str, Any]) -> dict[str, Any]:
    return row | {key: iso_time(row[key]) for key in ("expires", "checked") if key in row}


def _list(store: Path, as_json: bool) -> None:
    rows = [_dated(row) for row in certificates.reviewed(store)]
    if as_json:
        say_json(rows)
    elif not rows:
        note("There are no certificates.")
    else:
        table = (
            (c["org"], c["role"], c["model"], f"{c['passed']}/{c['samples']}", c["expires"][:10])
            + (f"revoked: {c['revoked']}" if c["revoked"] else c["status"],)
            for c in rows
        )
        say_table(("Org", "Role", "Model", "Passed", "Expires", "Status"), table)
