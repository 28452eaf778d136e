"""A shell command line, taken apart so that permissions can judge each part.

Verify judges again, so the same text must always give the same result: a change here changes the rules.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise, takewhile

from attrs import evolve, frozen

from conjure.support.shell_syntax import (
    ASSIGNMENT,
    MAX_DEPTH,
    NAME,
    RESERVED,
    UNKNOWN,
    Reader,
    Simple,
    TooComplex,
    Word,
    escaped,
)

MAX_CHARS = 100_000
MAX_WORK = 10 * MAX_CHARS  # characters of all that is found, since wrappers repeat their arguments

Words = Sequence[Word]

# Programs that run their operands as a command, with those of their short options that take a value.
_WRAPPERS = {
    **dict.fromkeys(("builtin", "busybox", "command", "nohup", "setsid"), ""),
    **{"doas": "aCu", "env": "aCPu", "exec": "a", "ionice": "cnpPu", "nice": "n", "stdbuf": "eio"},
    **{"sudo": "aCcDghpRrTtUu", "time": "fo", "xargs": "adEIJLnPRSs", "caffeinate": "tw", "npx": "pw"},
    **{"timeout": "ks", "flock": "Ew", "chroot": "", "chrt": "DPT", "taskset": ""},
    **dict.fromkeys(("ltrace", "nsenter", "strace", "unshare", "uvx", "xvfb-run"), None),  # any of them may
}
_VALUES = _WRAPPERS | {"git": "Cc"}
_AFTER_AN_OPERAND = ("timeout", "flock", "chroot", "chrt", "taskset")
_TAKES_TEXT = {"env": "S", "flock": "c", "npx": "c", "sudo": "sil"}  # options that take a whole line
_RUNNERS = {
    **dict.fromkeys(
        ("conda", "hatch", "mamba", "micromamba", "pdm", "pipenv", "pipx", "poetry", "uv"), "run"
    ),
    **dict.fromkeys(("bundle", "npm", "pnpm", "yarn"), "exec"),
}
_SHELLS = ("ash", "bash", "dash", "rbash", "sh")
_NOT_FOLLOWED = (
    *("csh", "fish", "ksh", "tcsh", "zsh", "parallel", "runuser", "script", "sg", "su", "watch"),
    # These builtins change what a name means, or evaluate text.
    *("alias", "bind", "compgen", "complete", "declare", "enable", "fc", "getopts", "hash", "jobs", "let"),
    *("local", "mapfile", "readarray", "readonly", "shopt", "typeset"),
)
# The shell runs or evaluates the values of these, or reads the rest of the line by them.
_ACTIVE = re.compile(
    r"BASH.*|ENV|HISTCMD|HOME|MAILCHECK|OPTIND|POSIXLY_CORRECT|PROMPT_COMMAND|PS[0-4]|S?RANDOM|SECONDS|SHELLOPTS"
)
_SAFE_SETTING = re.compile(r"[-+][Ceflnouvxc]+|--|--(?:login|noprofile|norc)|errexit|nounset|pipefail|xtrace")
_SUBFOLDER = re.compile(r"(?![-/~])(?!(?:.*/)?\.\.(?:/|\Z)).+")


@frozen
class CommandLine:
    parts: tuple[str, ...]  # all must be allowed: each simple command, assignment and redirection to a file
    wrapped: tuple[str, ...] = ()  # what those may run in turn, as `env rm x` runs `rm x`. None may be denied
    is_opaque: bool = False  # what it runs cannot be told from its text
    beginnings: tuple[str, ...] = ()  # of those that may go on in any way, as `git ` of `git $verb`


@lru_cache(maxsize=16)
def read_command(text: str) -> CommandLine:
    found, is_whole = _Findings(), False
    with suppress(TooComplex):
        found.script(text[:MAX_CHARS], 0)
        is_whole = len(text) <= MAX_CHARS
    wrapped = (one for one in found.wrapped if one not in found.parts)
    is_opaque = found.is_opaque or not is_whole
    return CommandLine(tuple(found.parts), tuple(wrapped), is_opaque, tuple(found.beginnings))


def read_pattern(pattern: str) -> str | None:
    """A permission's pattern, spelt as parts are. None if no part could match it, as with `a && b`."""
    sign = re.match(r" *(<<|<|>)>?", pattern)
    reader, words = Reader(pattern[sign.end() :] if sign else pattern), list[Word]()
    with suppress(TooComplex):
        while reader.skip_blanks() and (word := reader.word()):
            words.append(word)
        texts = [word.shown for word in words]
        is_whole = (
            reader.at == len(reader.text) and "\n" not in pattern and not re.search(r"\$\(?…", "".join(texts))
        )
        if not is_whole or reader.is_unsure or reader.found or not (sign or words):
            return None
        if sign:
            return " ".join([sign[1], *texts])
        if texts[0] not in RESERVED and not (ASSIGNMENT.match(texts[0]) and texts[1:] not in ([], ["*"])):
            return " ".join(texts)
    return None


class _Findings:
    def __init__(self) -> None:
        self.parts, self.wrapped, self.beginnings = dict[str, None](), dict[str, None](), dict[str, None]()
        self.is_opaque, self._work = False, 0

    def script(self, text: str, depth: int) -> None:
        self._spend(len(text))
        reader = Reader(text, depth)
        try:
            reader.read()
        finally:
            self.is_opaque |= reader.is_unsure
            for simple in reader.found:
                self._add(simple, is_part=not depth and not _only_enters_a_subfolder(simple))
        for simple in reader.found:
            if simple.kind == "command":
                self._follow(simple.words, depth + 1)

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise TooComplex

    def _add(self, simple: Simple, *, is_part: bool = False) -> None:
        texts = [word.shown for word in simple.words]
        if simple.kind == "command" and ASSIGNMENT.match(texts[0]):
            texts[0] = f"\\{texts[0]}"
        (self.parts if is_part else self.wrapped)[text := " ".join(texts)] = None
        if (n := next((n for n, word in enumerate(simple.words) if not word.is_known), None)) is not None:
            self.beginnings[" ".join([*texts[:n], escaped(simple.words[n].text)])] = None
        if simple.kind == "assignment":
            name = ASSIGNMENT.match(simple.words[0].text)
            self.is_opaque |= not name or bool(_ACTIVE.fullmatch(name[1]))
        self._spend(len(text))

    def _run(self, words: Words, depth: int) -> None:
        if words:
            self._add(Simple("command", tuple(words)))
            self._follow(words, depth + 1)

    def _follow(self, words: Words, depth: int) -> None:
        """Adds the other ways in which a command can be spelt, and what it runs in turn."""
        if depth > MAX_DEPTH:
            raise TooComplex
        first, args = words[0], words[1:]
        if not first.is_known or first.text in RESERVED or first.text.startswith("-"):
            self.is_opaque = True
            return
        name = first.text.rpartition("/")[2]
        head, starts = Word(name, first.shown.rpartition("/")[2]), _operands(args, _VALUES.get(name))
        for start in dict.fromkeys((0, *starts)):  # `git -C x push` is a `git push`
            self._add(Simple("command", (head, *args[start:])))
        for start in starts:
            if args[start].expands == "to any number" and (start or args[0].text.startswith("-")):
                self._add(Simple("command", (head, UNKNOWN)))
        if name in _WRAPPERS:
            self._wrapper(name, args, depth)
        elif name in _RUNNERS:
            for start in starts:
                self.is_opaque |= not args[start].is_known
                if args[start].is_one_of(_RUNNERS[name]):
                    self._run_operands(args[start + 1 :], None, depth)
        elif re.fullmatch(r"python[0-9.]*", name):
            modules = (n for n, word in enumerate(args[:8]) if word.is_one_of("-m"))
            self._run(args[next(modules, len(args)) + 1 :], depth)
        elif name in _SHELLS:
            self._shell(args, depth)
        elif name in ("eval", "trap"):
            texts = [word for word in args if not word.is_one_of("--")]
            self._text(texts if name == "eval" else [word for word in texts[:1] if word.shown != "-"], depth)
        elif name == "find":
            self._find(args, depth)
        elif name in ("export", "read", "unset"):
            self._variables(name, args, is_keyword=first.is_bare and depth == 1)
        else:
            self.is_opaque |= name in _NOT_FOLLOWED or _evaluates(name, args)

    def _wrapper(self, name: str, args: Words, depth: int) -> None:
        if name == "command" and args and args[0].is_one_of("-v", "-V"):
            return
        if name == "xargs":
            args = _with_input(args)
        starts = _operands(args, _WRAPPERS[name])
        if name in _TAKES_TEXT:
            options = args[: starts[-1] + 1 + (name == "flock")] if starts else args
            pattern = re.compile(f"-[A-Za-z0-9]*[{_TAKES_TEXT[name]}]|--[{_TAKES_TEXT[name].lower()}]")
            self.is_opaque |= any(pattern.match(word.text) for word in options)
        if name not in _AFTER_AN_OPERAND:
            return self._run_operands(args, _WRAPPERS[name], depth)
        for start in starts:
            self.is_opaque |= not args[start].is_known
            self._run_operands(args[start + 1 :], _WRAPPERS[name], depth)
        return None

    def _run_operands(self, args: Words, values: str | None, depth: int) -> None:
        for start in _operands(args, values):
            while start < len(args) and "=" in args[start].text and args[start].expands != "to any number":
                self._add(Simple("assignment", (args[start],)))
                start += 1
            self._run(args[start:], depth)

    def _text(self, words: Words, depth: int) -> None:
        self.is_opaque |= not all(word.is_known for word in words)
        self.script(" ".join(word.text + ("" if word.is_known else "$_") for word in words), depth)

    def _shell(self, args: Words, depth: int) -> None:
        options = list(takewhile(lambda word: word.is_known and _SAFE_SETTING.fullmatch(word.text), args))
        operand = args[len(options) : len(options) + 1]
        settings = sum(word.text.count("o") for word in options if re.match("[-+][^-]", word.text))
        self.is_opaque |= settings != sum(word.text.isalpha() for word in options)
        if any(re.fullmatch("[-+][^-]*c.*", word.text) for word in options):
            self._text(operand, depth)
            self.is_opaque |= not operand or operand[0].text.startswith(("-", "+"))
        else:
            self.is_opaque |= not (_is_script(operand) or [word.shown for word in args] == ["--version"])

    def _find(self, args: Words, depth: int) -> None:
        ends = [n for n, word in enumerate(args) if not word.is_known or word.text in (";", "+")]
        for n, word in enumerate(args):
            may_be_exec = not word.is_known and word.text[:1] in ("", "-")
            self.is_opaque |= may_be_exec and word.expands == "to any number"
            if word.is_one_of("-exec", "-execdir", "-ok", "-okdir") or (may_be_exec and n + 1 < ends[-1]):
                command = list(takewhile(lambda word: not word.is_one_of(";"), args[n + 1 :]))
                self._spend(len(args))
                if command and (word.is_known or not command[0].text.startswith("-")):
                    self._run([_replacing("{}", word) for word in command], depth)

    def _variables(self, builtin: str, args: Words, *, is_keyword: bool) -> None:
        for word in args:
            if builtin == "export" and ASSIGNMENT.match(word.text):
                self.is_opaque |= word.expands == "to any number" and not (is_keyword and word.is_bare)
                self._add(Simple("assignment", (word,)))
            elif not word.is_one_of("-r"):
                is_name = word.is_known and re.fullmatch(NAME, word.text)
                self.is_opaque |= not is_name or bool(_ACTIVE.fullmatch(word.text))


def _operands(args: Words, values: str | None) -> list[int]:
    """Where the first operand may be. `values` are the short options that take one, if that is known."""
    starts, may_be_value, is_value = list[int](), False, False
    for n, word in enumerate(args):
        if word.expands == "to any number":
            return [*starts, n]
        if is_value:
            is_value = False
        elif word.text.startswith("-"):
            letters, is_long = word.text[1:], word.text.startswith("--")
            is_open = is_long or values is None or not word.is_known
            may_be_value = is_open and "=" not in letters and not word.is_one_of("--")
            taking = (i for i, letter in enumerate(letters, 1) if letter in (values or ""))
            is_value = not is_open and next(taking, -1) == len(letters)
        else:
            starts.append(n)
            if not may_be_value:
                break
            may_be_value = False
    return starts


def _only_enters_a_subfolder(simple: Simple) -> bool:
    name, *args = simple.words
    is_cd = simple.kind == "command" and name.is_one_of("cd") and len(args) == 1
    return is_cd and args[0].is_known and bool(_SUBFOLDER.fullmatch(args[0].text))


def _is_script(operand: Words) -> bool:
    """A file, of which as little is known as of any program. Standard input is not one."""
    return bool(operand) and operand[0].is_known and not re.search(r"^[-+]|(^|/)(dev|proc)/", operand[0].text)


def _replacing(mark: str, word: Word) -> Word:
    if mark not in word.text:
        return word
    return Word(
        word.text.partition(mark)[0], word.shown, "to any number" if word.shown == mark else "to one word"
    )


def _with_input(args: Words) -> Words:
    """The arguments of xargs, which adds what it reads at the end, or wherever its mark stands."""
    marks, starts = list[tuple[int, Word]](), _operands(args, _WRAPPERS["xargs"])
    for n, word in enumerate(args[: starts[-1]] if starts else ()):
        if found := re.fullmatch(r"-[0oprtx]*([IJi])(.*)|--r[a-z]*=?(.*)", word.text, re.DOTALL):
            is_next = found[1] in ("I", "J") and not found[2] and word.is_known
            marks.append(
                (n + 1, args[n + 1]) if is_next else (n, evolve(word, text=found[2] or found[3] or "{}"))
            )
    for at, mark in marks:
        if len(marks) > 1 or not (mark.is_known and mark.text):
            return [UNKNOWN]
        args = [*args[: at + 1], *(_replacing(mark.text, word) for word in args[at + 1 :])]
    return [*args, UNKNOWN]


def _evaluates(name: str, args: Words) -> bool:
    """Whether a builtin may take an argument for a script, or for a variable, whose subscript it runs."""
    if name in ("source", "."):
        return not _is_script(args[:1])
    if name == "set":
        return not all(word.is_known and _SAFE_SETTING.fullmatch(word.text) for word in args)
    if name == "printf":
        form = args[0] if args else Word("", "")
        is_fixed = form.is_known or (form.text and len(args) == 1 and form.expands == "to one word")
        return not is_fixed or bool(re.search("^-|%[^A-Za-z%]*+[hjlLtz]*+n", form.text))
    if name == "wait":
        return any(word.text.startswith("-") or not (word.is_known or word.shown == "$!") for word in args)
    if name == "[[":  # the reader parts it at && and ||
        evaluating = ("-v", "-eq", "-ne", "-lt", "-le", "-gt", "-ge")
        return not (args and args[-1].shown == "]]") or any(word.is_one_of(*evaluating) for word in args)
    if name in ("test", "["):
        return any(word.expands == "to any number" for word in args) or any(
            (word.text == "-v" or not word.is_known) and ("[" in following.text or not following.is_known)
            for word, following in pairwise(args)
        )
    return False
