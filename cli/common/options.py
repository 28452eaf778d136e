"""The arguments and flags that several commands share, so that each is spelt and explained once."""

from pathlib import Path
from typing import Annotated

import typer


def _session_names(incomplete: str) -> list[str]:
    from conjure.cli.common.sessions import store_dir
    from conjure.interpreters.store.locations import list_sessions
    from conjure.support.errors import ConjureError

    try:
        names = ["latest", *(folder.name for folder in list_sessions(store_dir(None)))]
    except ConjureError:
        return []
    return [name for name in names if name.startswith(incomplete)]


def store_root(text: str) -> Path:
    """A database's URL becomes the folder that stands for it, so its password goes no further than here."""
    from conjure.interpreters.store.locations import root_of
    from conjure.interpreters.store.postgres.url import parse

    return root_of(text) if parse(str(text)) else Path(text)


SessionArg = Annotated[
    str,
    typer.Argument(
        metavar="S",
        help="A session: its name, a unique prefix, latest, a folder or an archive.",
        autocompletion=_session_names,
    ),
]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="CONFIG", help="By default, conjure.yaml.")
]
ConfigArg = Annotated[Path | None, typer.Argument(metavar="CONFIG", help="By default, conjure.yaml.")]
StoreOption = Annotated[
    Path | None,
    typer.Option(
        "--store",
        metavar="STORE",
        parser=store_root,
        envvar="CONJURE_STORE",
        help="Where sessions are kept: a folder or a postgresql:// URL. By default, where the config says.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TaskOption = Annotated[
    str | None, typer.Option("--task", "-t", metavar="TEXT", help="What to do. - reads it from stdin.")
]
FilesOption = Annotated[
    list[Path] | None,
    typer.Option("--file", metavar="PATH", help="An image, PDF or text to send with it. Repeat it for more."),
]
OutOption = Annotated[
    Path | None, typer.Option("--out", metavar="FOLDER", help="For an org: where to put its artifacts.")
]
NameOption = Annotated[str | None, typer.Option("--session", metavar="NAME", help="A name for the session.")]
BudgetOption = Annotated[
    str | None,
    typer.Option("--budget", metavar="USD", help="The most that the whole tree may spend, or none."),
]
ModelOption = Annotated[
    str | None, typer.Option("--model", metavar="ID", help="A model's id or name, or provider/model.")
]
DeliberationOption = Annotated[
    str | None,
    typer.Option("--deliberation", metavar="MODE", help="For an org: hierarchy, consensus or first-valid."),
]
DryRunFlag = Annotated[
    bool, typer.Option("--dry-run", help="Use a stand-in that is not a model, and fire no outside tool.")
]
AutoApproveFlag = Annotated[
    bool, typer.Option("--auto-approve", help="Allow every tool that would ask. What is denied stays denied.")
]
