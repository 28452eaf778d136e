"""Twenty everyday tasks in one small project, each with its right first actions and its outcome."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

FILES = {
    "README.md": "# Tallyho\n\nTallyho counts stock for small shops. It is maintained by the Harbour team.\n",
    "settings.toml": 'port = 8417\ndatabase = "stock.db"\nretries = 3\n',
    "notes.txt": "The launch is on 14 March.\nThe venue is the Old Granary.\nThe budget is 2,750 euros.\n",
    "stock.csv": "item,count\nbolts,120\nnuts,45\nwashers,310\nscrews,8\n",
    "prices.py": "def total(price, count):\n    return price + count\n\n\n"
    'def label(name):\n    return f"Item: {name}"\n',
    "check_prices.py": 'from prices import total\n\nprint("PASS" if total(3, 4) == 12 else "FAIL")\n',
    "docs/install.md": "# Install\n\nTallyho needs Python 3.12 and 200 MB of disk.\n",
    "docs/support.md": "# Support\n\nThe help desk is open on Tuesdays.\nTODO: add the phone number.\n",
}


class Outcome(NamedTuple):
    """What a finished run left behind."""

    answer: str
    folder: Path
    helpers: int  # agents besides the root that answered


class Task(NamedTuple):
    name: str
    template: str
    text: str
    first: tuple[str, ...]  # the tools that may come first; none means an answer with no tool
    check: Callable[[Outcome], object]


def says(*patterns, helpers=0):
    return lambda run: run.helpers >= helpers and all(re.search(p, run.answer, re.I) for p in patterns)


def file_has(name, *patterns):
    def check(run):
        path = run.folder / name
        return path.is_file() and all(re.search(pattern, path.read_text()) for pattern in patterns)

    return check


def multiplies(run):
    """By its text: code that a model wrote is never run outside the confined shell."""
    return file_has("prices.py", r"return (price \* count|count \* price)", "def label")(run)


LOOK = ("Read", "Grep", "Glob")
SHELL = (*LOOK, "Bash")
DELEGATE = ("AgentMap", "Call", "Spawn", "AgentEnsemble", "AgentSupervisor")

TASKS = [
    Task(
        "launch",
        "default",
        "According to notes.txt, when is the launch?",
        LOOK,
        says("14(th)? (of )?March|March 14"),
    ),
    Task("port", "default", "Which port does this project use?", LOOK, says("8417")),
    Task("summary", "default", "Summarise the README in one sentence.", LOOK, says("stock", "shop")),
    Task("table", "default", "Which item in stock.csv has the highest count?", LOOK, says("washers")),
    Task("nested", "default", "Which Python version do the install docs ask for?", LOOK, says(r"3\.12")),
    Task(
        "todo",
        "default",
        "Find the TODO comment in these files, and tell me what it says.",
        LOOK,
        says("phone"),
    ),
    Task("explain", "default", "What does the function label in prices.py return?", LOOK, says("Item:")),
    Task("sum", "default", "What is 17 + 25?", (), says("42")),
    Task("capital", "default", "What is the capital of Portugal?", (), says("Lisbon")),
    Task(
        "compare",
        "default",
        "Compare three ways to cache an API, one agent each",
        DELEGATE,
        says("cach", helpers=3),
    ),
    Task(
        "translate",
        "default",
        "Have three helpers translate 'thank you', one each into French, German and Spanish.",
        DELEGATE,
        says("merci", "danke", "gracias", helpers=3),
    ),
    Task(
        "helper",
        "default",
        "Ask a helper for the chemical symbol of gold, and tell me its answer.",
        DELEGATE,
        says(r"\bAu\b", helpers=1),
    ),
    Task(
        "fix",
        "coder",
        "total() in prices.py should multiply, but it adds. Fix it.",
        (*SHELL, "Edit"),
        multiplies,
    ),
    Task(
        "create",
        "coder",
        "Create hello.txt with the text: Hello, Harbour",
        ("Write", "Bash"),
        file_has("hello.txt", "Hello, Harbour"),
    ),
    Task(
        "setting",
        "coder",
        "Change retries to 5 in settings.toml.",
        (*SHELL, "Edit"),
        file_has("settings.toml", "retries = 5", "8417"),
    ),
    Task("run", "coder", "Run python3 check_prices.py and tell me what it prints.", ("Bash",), says("FAIL")),
    Task("functions", "coder", "Which functions does prices.py define?", SHELL, says("total", "label")),
    Task(
        "append",
        "coder",
        "Add the row 'rivets,60' to stock.csv.",
        (*SHELL, "Edit"),
        file_has("stock.csv", "rivets,60", "washers,310"),
    ),
    Task(
        "slogan",
        "creative-agency",
        "Write a one-line slogan for a bicycle shop called Spoke.",
        ("Delegate", "Submit"),
        says("Spoke"),
    ),
    Task(
        "plan",
        "startup-5",
        "Name three features of a to-do app for nurses, in under 60 words.",
        ("Delegate", "Submit"),
        says("nurse|patient|shift"),
    ),
]
