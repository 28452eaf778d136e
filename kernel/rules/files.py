"""The record of files, and isolated copies. The host looks at the disk, and the log names what it saw."""

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.ids import USER, parent_of
from conjure.kernel.rules import addresses, endings, mail
from conjure.kernel.rules.transaction import Transaction, rule, stale
from conjure.support.wording import say


@rule(cmd.RecordFiles)
def record_files(tx: Transaction, c: cmd.RecordFiles) -> None:
    known = tx.d.files.get(c.copy)
    if known is None and c.copy != USER:
        stale(f"The copy of {c.copy}")
    if c.copy != USER and (c.cause == "copied") != (known is not None and known.tree is None):
        stale(f"Making the copy of {c.copy}")
    if known is None or known.tree != c.tree or c.left_out is not None or c.source:
        tx.emit(
            ev.FilesRecorded(
                c.copy, c.tree, c.cause, c.calls, c.paths, c.left_out, c.source, c.source_tree, c.during
            )
        )


@rule(cmd.FailCopy)
def fail_copy(tx: Transaction, c: cmd.FailCopy) -> None:
    """It must not work in its parent's files instead, so it ends, and whoever answers for it is told why."""
    d = tx.d
    if not addresses.is_live(d, c.copy) or d.files[c.copy].tree is not None:
        stale(f"Making the copy of {c.copy}")
    error, requests = say("workspace", agent=c.copy, why=c.error), mail.requests_to(d, c.copy)
    for key in requests:
        mail.fail(tx, key, "workspace", error)
    if not requests:
        guardian = d.agents[c.copy].profile.scope or parent_of(c.copy)
        mail.post(tx, c.copy, guardian, "failure", {"code": "workspace", "error": error})
    tx.emit(ev.TurnEnded(c.copy, None, "workspace", error))
    endings.end_agent(tx, c.copy, c.copy)
