"""The `conjure` command. A command's module is imported only when that command runs."""

import errno
import gc
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from conjure.cli.common.loading import interrupt_ends_process
from conjure.support.errors import ConfigError, ConjureError, Paused

# By job, each name with its module in this package and its function or Typer app, and one line of help.
GROUPS: dict[str, dict[str, tuple[str, str]]] = {
    "Set up": {
        "demo": ("demo.command:demo", "See a kill, a resume, a fork and a tree. Needs no key."),
        "init": ("init:init", "Write a conjure.yaml for the keys and tools found here."),
        "check": ("check:check", "Check a config and what it needs, or try its models."),
        "config": ("keys:app", "Save, remove and list API keys."),
        "models": ("check:models", "List the models that agents can use, with their prices."),
        "login": ("login:login", "Log in to an MCP server."),
        "logout": ("login:logout", "Forget the login to an MCP server."),
    },
    "Run a job": {
        "run": ("run:run", "Run a config's agents."),
        "map": ("map:map_", "Put one prompt to each row of a table, or each file of a folder."),
        "workflow": ("workflow:app", "Run a script that drives many agents."),
        "repl": ("repl:repl", "Talk to a config's agents in this terminal."),
        "web": ("web:web", "Watch, steer and replay a session in the browser."),
    },
    "Watch and steer it": {
        "watch": ("watch:watch", "Follow a session's phases, costs and findings, or play it back."),
        "send": ("steer:send", "Send a message to an agent of a live or stopped session."),
        "approve": ("steer:approve", "Allow a tool call that waits."),
        "deny": ("steer:deny", "Refuse a tool call that waits."),
        "pause": ("steer:pause", "Hold a running session between steps, until a resume."),
        "quit": ("web:quit_", "Stop a running session or daemon. It can be resumed."),
    },
    "Go on, or try another way": {
        "resume": ("resume:resume", "Continue a session after a stop, a pause or a crash."),
        "fork": ("resume:fork", "Run on from an earlier event, with something changed."),
        "rerun": ("orgs.rerun:rerun", "Run a session's goal again, perhaps deliberating another way."),
        "diff": ("replay:diff", "Show where two runs part, and how their results and costs differ."),
    },
    "Find out what happened": {
        "sessions": ("records.views:sessions", "List the sessions, with their status and cost."),
        "tree": ("records.views:tree", "Show a session's agents, with their status and cost."),
        "cost": ("records.cost:cost", "Show what was spent, by agent, subtree, model and phase."),
        "trail": ("records.streams:trail", "Print every message between agents, with its reasoning."),
        "inbox": ("records.views:inbox", "Show the mail that an agent received."),
        "log": ("records.streams:log", "Print a session's events, or follow them."),
        "request": ("records.request:request", "Print a model call's request, as it was sent."),
        "why": ("records.authority:why", "Explain whether an agent could reach an address or use a tool."),
        "audit": ("records.authority:audit", "Recheck a log against the authority held at each moment."),
        "replay": ("replay:replay", "Rebuild a session from its log, and verify it."),
    },
    "Review changes to files": {
        "changes": ("records.files:changes", "Print the agents' changes to files, as a patch."),
        "blame": ("records.files:blame", "Show the agent and model call behind each line of a file."),
        "undo": ("records.files:undo", "Put the files back as they were, keeping your own edits."),
        "apply": ("records.files:apply", "Bring a fork's or an isolated agent's changes into your folder."),
    },
    "Measure quality against cost": {
        "benchmark": ("benchmark:benchmark", "Compare configs, models and scripts on a set of tasks."),
        "certify": ("orgs.certify:certify", "Test whether the cheap model can take over a role's work."),
    },
    "Look after an org's roles": {
        "personas": ("orgs.personas:app", "List, show and add personas for roles."),
        "memory": ("orgs.memory:app", "List and forget the notes that roles keep."),
    },
    "Share and tidy sessions": {
        "export": ("records.export:export", "Write a scrubbed copy of a session to hand to someone."),
        "trace": ("records.streams:trace", "Send a session to an OpenTelemetry collector."),
        "copy": ("records.transfer:copy", "Copy a session to another store, such as a database."),
        "delete": ("records.transfer:delete", "Delete a session, with its log and its files."),
    },
    "Hand conjure to a coding agent": {
        "skill": ("skill:app", "Teach Claude Code, Codex and others to write workflows."),
        "mcp": ("mcp_server:mcp", "Serve conjure to a coding agent over stdio."),
    },
}
COMMANDS = {name: entry for group in GROUPS.values() for name, entry in group.items()}


def load_command(name: str) -> Any:
    target, summary = COMMANDS[name]
    module, _, attribute = target.partition(":")
    found = getattr(import_module(f"conjure.cli.commands.{module}"), attribute)
    holder = typer.Typer(add_completion=False, rich_markup_mode=None)
    if isinstance(found, typer.Typer):
        holder.add_typer(found, name=name, help=summary, no_args_is_help=found.registered_callback is None)
    else:
        holder.command(name, help=f"{summary}\n\n{_details(found)}".strip())(found)
    return typer.main.get_group(holder).commands[name]


def _details(function: Any) -> str:
    from inspect import getdoc

    return getdoc(function) or ""


class _Commands(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name, (_, summary) in COMMANDS.items():  # placeholders, enough for help and completion
            self.add_command(TyperCommand(name, help=summary, short_help=summary))

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for job, group in GROUPS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), summary) for name, (_, summary) in group.items()])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args[:1] in (["help"], ["version"]):  # as with git
            args = [*args[1:], f"--{args[0]}"]
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in COMMANDS:
            with interrupt_ends_process():
                self.add_command(load_command(args[0]))
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """The one place where an error becomes a message and an exit code."""
        try:
            return super().invoke(ctx)
        except ConjureError as error:
            message = str(error)
            code = 2 if isinstance(error, ConfigError) else 3 if isinstance(error, Paused) else 1
        except OSError as error:
            if error.errno == errno.EPIPE:  # as in `conjure log S | head`; typer ends quietly
                raise
            message, code = (f"{error.filename}: {error.strerror}." if error.filename else str(error)), 1
        except Exception as error:
            if isinstance(usage := getattr(error, "message", None), str):  # typer's own, which it prints
                from conjure.interpreters.store.postgres.url import without_passwords

                vars(error)["message"] = without_passwords(usage)
            raise
        from conjure.cli.common.output import fail

        fail(message)
        raise typer.Exit(code)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"conjure {version('conjure-runtime')}")
        raise typer.Exit


app = typer.Typer(
    name="conjure",
    cls=_Commands,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


@app.callback()
def conjure(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Run trees of LLM agents that resume, replay and keep to their budget.

    New here? `conjure demo` needs no key.
    """


def main() -> None:
    # A log is many small objects with no cycles: collecting as often as the default does only costs time.
    gc.set_threshold(50_000)
    app(prog_name="conjure")
