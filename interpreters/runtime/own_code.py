"""The user's Python that a config names: toolkits, and a deliberation. A log never names code to import."""

from collections.abc import Iterator, Mapping
from inspect import isgeneratorfunction

from conjure.effects.programs.org.chart import PREFIX
from conjure.effects.programs.org.org_context import as_program
from conjure.effects.programs.running import Program
from conjure.interpreters.config.importer import SessionImporter
from conjure.interpreters.config.model import DELIBERATIONS, Config, Where
from conjure.interpreters.session.setup import Functions
from conjure.interpreters.tools.functions import FunctionToolkit, import_functions
from conjure.kernel.events import ToolkitListed
from conjure.kernel.rules.authority import unmatched
from conjure.kernel.state import State
from conjure.support.errors import ConfigError


def programs(config: Config, importer: SessionImporter) -> dict[str, Program]:
    if config.org is None or (mode := config.org.deliberation) in DELIBERATIONS:
        return {}
    where = ("org", "deliberation")
    try:
        [function] = import_functions(mode, importer)
    except ConfigError as error:
        raise config.error(where, str(error).removeprefix("python_tools: ")) from None
    if not isgeneratorfunction(function):
        raise config.error(
            where, f"{mode} must be a generator, with steps such as `yield from org.work(...)`."
        )
    return {PREFIX + mode: as_program(function)}


def toolkits(config: Config, importer: SessionImporter, given: Functions) -> dict[str, ToolkitListed]:
    listings = {}
    for name in dict.fromkeys([*config.python_tools, *given]):
        toolkit = FunctionToolkit(name, given.get(name, ()), config.python_tools.get(name, ()), importer)
        try:
            listings[name] = ToolkitListed(name, toolkit.schemas())
        except ConfigError as error:
            raise config.error(("python_tools", name), str(error).removeprefix("python_tools: ")) from None
    return listings


def check_names(config: Config, listings: Mapping[str, ToolkitListed]) -> None:
    """The kernel checks too, but only once an agent holds the toolkit, and it knows no line numbers."""
    d = State(toolkits=listings)
    for where, name in _tool_names(config):
        if problem := unmatched(d, [name]):
            raise config.error(where, problem)


def _tool_names(config: Config) -> Iterator[tuple[Where, str]]:
    roles = enumerate(config.org.agents if config.org else ())
    sections: dict[Where, object] = {("root",): config.root, ("workflow",): config.workflow}
    for where, section in (sections | {("org", "agents", n): role for n, role in roles}).items():
        yield from (
            ((*where, "permissions", name), name) for name in getattr(section, "permissions", None) or ()
        )
        for key in ("tools", "toolkits", "grants"):
            yield from (((*where, key), name) for name in getattr(section, key, None) or ())
