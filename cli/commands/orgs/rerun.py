"""`conjure rerun`."""

import typer

from conjure.cli.common import options as o
from conjure.cli.common.launch import Flags, give_task, start
from conjure.cli.common.output import note
from conjure.cli.common.sessions import as_argument, resolve_session, store_dir
from conjure.cli.terminal.follow import follow
from conjure.cli.terminal.org_view import OrgRunView, out_folder
from conjure.effects.outcomes import body_parts
from conjure.effects.programs.org.chart import PREFIX
from conjure.interpreters.runtime.resuming import stored_config
from conjure.interpreters.store.attachments import StoredFiles
from conjure.interpreters.store.folders import fresh_name, read_manifest
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import events as ev
from conjure.kernel.content import Content, content_of, contents_in, has_content
from conjure.kernel.ids import ROOT, USER
from conjure.support.errors import ConfigError


def rerun(
    source: o.SessionArg,
    deliberation: o.DeliberationOption = None,
    model: o.ModelOption = None,
    budget: o.BudgetOption = None,
    out: o.OutOption = None,
    session: o.NameOption = None,
    dry_run: o.DryRunFlag = False,
    auto_approve: o.AutoApproveFlag = False,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """A new session gets the first goal of S, under its config, or that file as it is now if it was edited.

    Everything is paid for again, and tools fire again. A dry run stays one.
    """
    origin = resolve_session(source, store)
    manifest = read_manifest(origin)
    if "archive" in manifest:
        raise ConfigError(f"{source} is an export. Rerun the session that it was made from.")
    config = stored_config(origin, manifest)
    goal = next(filter(None, map(_goal, JournalReader(origin).events())), None)
    if config is None or goal is None or not (config.org or config.root):
        raise ConfigError(
            f"{origin.name} has no config or no goal to run again. Use: conjure run --task TEXT"
        )
    stored = StoredFiles(store_at(origin))
    text, files = goal[0], [stored.as_files(one.reference) for one in goal[1]]
    home = origin.parents[1] if store is None and origin.parent.name == "sessions" else store_dir(store)
    name = session or fresh_name()
    flags = Flags(
        session=name,
        budget=budget,
        model=model,
        deliberation=deliberation,
        dry_run=dry_run or manifest.get("dry_run", False),
        auto_approve=auto_approve,
        store=home,
    )
    view = OrgRunView(out_folder(out, config, home))
    try:
        follow(
            lambda: start(config, flags), lambda rt: give_task(rt, text, files), as_json=as_json, view=view
        )
    except typer.Exit:
        note(f"Compare with: conjure diff {as_argument(origin)} {as_argument(home / 'sessions' / name)}")
        raise


def _goal(event: ev.Event) -> tuple[str, list[Content]] | None:
    if isinstance(event, ev.ProgramStarted) and event.name.startswith(PREFIX):
        return str(event.args["goal"]), list(contents_in(event.args.get("files")))
    if isinstance(event, ev.Sent) and (event.from_, event.to) == (USER, ROOT):
        is_typed = has_content(event.body) and isinstance(event.body, list) and isinstance(event.body[0], str)
        if is_typed and all(map(content_of, event.body[1:])):
            return event.body[0], list(contents_in(event.body))
        return body_parts(event.body)
    return None
