"""Small pieces that every screen draws alike. Whatever an agent wrote passes through `plain` here."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.text import Text

from conjure.cli.terminal.tree_view import STATUS_STYLES
from conjure.kernel.draft import Draft
from conjure.kernel.ids import ROOT, lineage
from conjure.kernel.models import NANO, dollars
from conjure.kernel.state import Account, State
from conjure.kernel.status import agent_status, session_status
from conjure.projections.costs import cost_text
from conjure.projections.inbox import inbox_rows, name_of
from conjure.projections.text import body_text, count, one_line, plain

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

MAX_MARKDOWN = 20_000  # characters; longer text is shown as it is
MAX_COLOURED = 3000  # characters of code, since a lexer can take quadratic time
MAX_SHOWN = 200_000
SESSION_STYLES = {"running": "cyan", "done": "green", "ready": "green", "failed": "red"}


def line(*parts: str | Text | tuple[str, str]) -> Text:
    """A line that is cut at the edge of the screen, and never wraps."""
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def stack(lines: Iterable[Text]) -> Text:
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def name(state: State | Draft, address: str) -> str:
    return "you" if address == "@user" else one_line(name_of(state, address), 30)


def prose(body: Any) -> RenderableType:
    """A message in full."""
    from rich.markdown import Markdown

    text = body_text(body)
    if len(text) > MAX_SHOWN:
        text = f"{text[:MAX_SHOWN]}\n… and {len(text) - MAX_SHOWN:,} more characters, which are in the log."
    if not isinstance(body, str) or len(text) > MAX_MARKDOWN:
        return Text(plain(text))
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _parser().parse(plain(text))
    for token in (child for block in markdown.parsed for child in block.children or ()):
        if token.type == "softbreak":  # in a chat, a new line is meant as one
            token.type = "hardbreak"
    for block in markdown.parsed:
        if block.type == "fence" and len(block.content) > MAX_COLOURED:
            block.info = ""
    return markdown


@cache
def _parser() -> "MarkdownIt":
    """rich would drop `<T>` as HTML, and an entity or an autolink can spell a control character."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    return parser.disable(["entity", "autolink", "image", "reference"])


def ansi(console: Console, things: Iterable[RenderableType], width: int) -> str:
    """Rendered for a terminal, without the padding that would wrap if it were made narrower."""
    options = console.options.update_width(width)
    with console.capture() as capture:
        for thing in things:
            for segments in console.render_lines(thing, options, pad=False):
                text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
                text.rstrip()
                console.print(text, soft_wrap=True)
    return capture.get()


def bar(part: float, whole: float, width: int) -> Text:
    share = min(1.0, part / whole) if whole else 1.0
    full, eighths = divmod(max(round(share * width * 8), part > 0), 8)
    filled = "█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()
    return Text.assemble(
        (filled, "red" if share >= 0.9 else "yellow" if share >= 0.7 else "green"),
        ("·" * (width - len(filled)), "dim"),
    )


def spend(state: State, address: str = ROOT) -> str:
    account = state.accounts.get(address) or Account()
    budget = "" if account.budget is None else f" of {dollars(account.budget)}"
    return cost_text(account.total, account.estimated, account.unpriced) + budget


def status_line(state: State, status: str | None = None) -> Text:
    """With no `status`, that of a session that is listening for the user."""
    status = status or session_status(state)[0].replace("done", "ready")
    agents = count(len(state.agents), "agent")
    return line((status, SESSION_STYLES.get(status, "yellow")), (f" · {spend(state)} · {agents}", "dim"))


def census(state: State, addresses: Iterable[str]) -> str:
    return counted(Counter(agent_status(state, state.agents[address]) for address in addresses))


def counted(statuses: Mapping[Any, int]) -> str:
    return ", ".join(f"{statuses[status]:,} {status}" for status in STATUS_STYLES if statuses.get(status))


def agent_lines(state: State, rows: Sequence[dict[str, Any]], width: int) -> list[Text]:
    """Rows of `tree.outline` in columns. A bar is the agent's share of the nearest budget above it."""
    agents = [row for row in rows if "hidden" not in row]
    names = min(max((cell_len(_title(row).plain) for row in agents), default=0), max(16, width * 2 // 5))
    statuses = max((len(row["status"]) for row in agents), default=0)
    costs = max((len(_cost(state, row)) for row in agents), default=0)
    lines = []
    for row in rows:
        if hidden := row.get("hidden"):
            text = line((f"{row['guide']}{sum(hidden.values()):,} more: {counted(hidden)}", "dim"))
        else:
            text = _title(row)
            text.truncate(names, overflow="ellipsis", pad=True)
            text.append(f"  {row['status']:<{statuses}}  ", STATUS_STYLES[row["status"]])
            text.append(f"{_cost(state, row):<{costs}}  " if costs else "")
            if (ceiling := _ceiling(state, row["address"])) is not None:
                text.append(bar(row["priced_usd"] * NANO, ceiling, 5 if width < 100 else 12)).append("  ")
            text.append(row["activity"] or _task(state, row), "" if row["activity"] else "dim")
        text.truncate(width, overflow="ellipsis")
        lines.append(text)
    return lines


def _title(row: dict[str, Any]) -> Text:
    label = f" {one_line(row['label'], 40)}" if row["label"] else ""
    weight = "dim" if row["status"] == "ended" else "bold"
    return line((row["guide"], "dim"), (row["address"], "dim" if label else weight), (label, weight))


def _task(state: State, row: dict[str, Any]) -> str:
    """A program's workers share one prompt, so what each was given tells them apart better."""
    inbox = state.mailboxes[row["address"]].inbox
    if not (inbox and state.agents[row["address"]].profile.scope):
        return str(row["role"])
    body = state.messages[inbox[0]].body
    return one_line(body.get("item", body) if isinstance(body, dict) else body, 200)


def _cost(state: State, row: dict[str, Any]) -> str:
    if row["budget_usd"] is not None:
        return spend(state, row["address"])
    return "" if row["cost_usd"] == 0 and not row["model"] else str(row["cost"])


def _ceiling(state: State, address: str) -> int | None:
    accounts = (state.accounts.get(above) for above in lineage(address))
    return next((account.budget for account in accounts if account and account.budget is not None), None)


def inbox_lines(state: State, address: str, most: int) -> list[Text]:
    lines = []
    for row in inbox_rows(state, address, most):
        mark = "open" if row["open"] else "" if row["read"] or address == "@user" else "unread"
        kind = f" {row['tag'] or row['kind']}{f' ({mark})' if mark else ''}  "
        sender = name(state, row["from"])
        lines.append(line((sender, "bold"), (plain(kind), "dim"), one_line(row["body"], 400)))
    return lines or [line(("No mail.", "dim"))]


def cost_lines(report: dict[str, Any], most: int) -> list[Text]:
    """The total, then the dearest models, phases and agents, from `costs.Ledger.report`."""
    rows = [("Total", report["total"])]
    for kind in ("model", "phase", "agent"):
        found = [row for row in report[f"by_{kind}"] if row["calls"] and row[kind]]
        found.sort(key=lambda row: -row["priced_usd"])
        if found:
            rows.append((f"By {kind}" + (f", {most} of {len(found):,}" if len(found) > most else ""), None))
        rows += [
            (f"  {one_line(row[kind], 60)} {one_line(row.get('label') or '', 40)}", row)
            for row in found[:most]
        ]
    names = min(38, max(cell_len(title) for title, _ in rows))
    costs = max(len(row["cost"]) for _, row in rows if row)
    lines = []
    for title, row in rows:
        text = line((title, "" if title.startswith(" ") else "bold"))
        if row:
            text.truncate(names, overflow="ellipsis", pad=True)
            text.append(f"  {row['cost']:<{costs}}  ")
            text.append(f"{count(row['calls'], 'call')}, {count(row['tokens']['total'], 'token')}", "dim")
        lines.append(text)
    return lines
