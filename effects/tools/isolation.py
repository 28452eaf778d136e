"""The tools for a descendant's isolated copy. Whoever can read or write files has them."""

from conjure.effects.declarations import DESCENDANT, Args, Group, texts
from conjure.kernel.rules import addresses
from conjure.kernel.state import State

ISOLATION = Group("isolation")


@ISOLATION.tool(
    "Changes",
    "See what an isolated helper has changed in its copy of your files, as a diff.",
    "address",
    idempotent=True,
    effect="reads",
    follows="Read",
    address=DESCENDANT,
)
def changes(d: State, by: str, args: Args) -> None:
    addresses.isolated_below(d, by, args["address"])


@ISOLATION.tool(
    "Merge",
    "Bring an isolated helper's changes into your files. If any conflict, nothing is written and you are "
    "shown where.",
    "address",
    idempotent=True,
    effect="changes",
    subject="address",
    follows="Write",
    address=DESCENDANT,
    mine=texts("Files in which your lines win a conflict"),
    theirs=texts("Files in which its lines win"),
)
def merge(d: State, by: str, args: Args) -> None:
    addresses.isolated_below(d, by, args["address"])
