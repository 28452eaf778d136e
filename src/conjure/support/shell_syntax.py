"""Reads a line of bash into simple commands, in one pass.

It finds at least all that bash would run, or else says that it is unsure. Even then it reads on as well as it
can, so that a denied command is still refused. It checks no grammar: bash runs less of a wrong line.
"""

import re
from typing import Literal

from attrs import define, frozen

MAX_DEPTH = 16
KEYWORDS = frozenset({"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "{", "}", "!"})
RESERVED = KEYWORDS | {"for", "in", "case", "esac", "select", "function", "coproc"}
NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
ASSIGNMENT = re.compile(rf"({NAME})\+?=")

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+")
_CONTINUATIONS = re.compile(r"(?:\\\n)*+")
_WORD_END = re.compile(r"(?:\\\n)*+(?:[ \t\n;&|)(]|[<>](?!\()|\Z)")
_PLAIN = re.compile(r"""[^ \t\n;&|()<>\\'"$`]++""")
_QUOTED = re.compile(r"""[^\\"$`]++""")
_REDIRECTION = re.compile(r"([0-9]*+)(<<<|<<-?|[<>]&|<>|>[>|]|[<>](?!\())|&>>?")
_SECOND_BRACKET = re.compile(r"(?:\\\n)*+\(")
_NUMBER = re.compile(r"\$(?:[?#$]|\(\([0-9 +*/%-]++\)\))")
# Any other form can assign, or evaluate a value as arithmetic, which runs the commands in its subscripts.
_VARIABLE = re.compile(
    rf"\$(?:{NAME}|[0-9@*!-]|\{{#?(?:{NAME}|[0-9]++|[@*])"
    r"(?:(?::?[-+?]|[#%/^,])[A-Za-z0-9_ .,:=+*?/#%@^-]*+)?\})"
)
_ANSI = re.compile(r"\$'(?:[^\\']|\\.)*+'", re.DOTALL)
_SPECIAL = re.compile(r"""[ \t\n\\$`<>;&|()#'"]""")


class TooComplex(Exception):
    """A bound was reached."""


@frozen
class Word:
    text: str  # without quotes, and only as far as the first expansion
    shown: str  # all of it, in one spelling, with backslashes in place of quotes
    expands: Literal["no", "to one word", "to any number"] = "no"
    is_bare: bool = True  # it has no quotes

    @property
    def is_known(self) -> bool:
        return self.expands == "no"

    def is_one_of(self, *texts: str) -> bool:
        return self.is_known and self.text in texts


UNKNOWN = Word("", "$…", "to any number")


def escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)


@frozen
class Simple:
    """A command's words, an assignment, or an operator and its file."""

    kind: Literal["command", "assignment", "redirection"]
    words: tuple[Word, ...]


@define
class _Spelling:
    """A word so far."""

    known: list[str]
    shown: list[str]
    expands: Literal["no", "to one word", "to any number"] = "no"
    is_bare: bool = True

    def add(self, text: str, *, is_quoted: bool = True) -> None:
        self.known += [text] if self.expands == "no" else []
        self.shown.append(escaped(text))
        self.is_bare &= not is_quoted

    def expand(self, shown: str, *, splits: bool) -> None:
        self.expands = "to any number" if splits or self.expands == "to any number" else "to one word"
        self.shown.append(shown)


class Reader:
    def __init__(self, text: str, depth: int = 0) -> None:
        self.text, self.at, self.depth = text, 0, depth
        self.found: list[Simple] = []
        self.is_unsure = "\0" in text
        self._documents: list[tuple[Word, bool, int]] = []  # whose lines are to come: end, tabs, depth

    def read(self, *, in_brackets: bool = False) -> None:
        """To the end of the text, or of the brackets."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise TooComplex
        while self.skip_blanks():
            char = self.text[self.at]
            if char not in "\n;|&()#" or self.text.startswith("&>", self.at):
                self._command()
                continue
            self.at += 1
            if char == "#":
                self._doubt(")" in self._line() and in_brackets)  # as macOS's old bash counts them
            elif char == "\n":
                self._read_documents(in_brackets)
            elif char == "(":
                self._brackets()
            elif char == ")" and in_brackets:
                break
            self._doubt(char == ")")
        else:
            self._doubt(in_brackets)
        self._doubt(any(depth == self.depth for _, _, depth in self._documents[-1:]))
        self.depth -= 1

    def _doubt(self, is_unsure: bool) -> None:
        self.is_unsure |= is_unsure

    def skip_blanks(self) -> bool:
        """Whether anything follows."""
        self._take(_BLANKS)
        return self.at < len(self.text)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def _up_to(self, char: str) -> str:
        start, end = self.at, self.text.find(char, self.at)
        self.at = end if end >= 0 else len(self.text)
        return self.text[start : self.at]

    def _line(self) -> str:
        return self._up_to("\n")

    def _closed_by(self, quote: str) -> str:
        text = self._up_to(quote)
        self._doubt(self.at == len(self.text))
        self.at = min(self.at + 1, len(self.text))
        return text

    def _brackets(self) -> None:
        self._doubt(bool(_SECOND_BRACKET.match(self.text, self.at)))  # arithmetic
        self.read(in_brackets=True)

    def _command(self) -> None:
        words, is_first, takes_words = list[Word](), True, True
        while self.skip_blanks():
            start = self.at
            if operator := self._take(_REDIRECTION):
                self._redirection(operator)
                takes_words &= not operator[0].startswith("&")  # to a plain sh, they are another command
            elif (word := self.word()) is None:
                break
            elif is_first and word.is_bare and word.shown in RESERVED:
                self._doubt(word.shown not in KEYWORDS and not (word.shown == "for" and self._loop()))
                return
            elif not words and ASSIGNMENT.match(self.text, start):
                self.found.append(Simple("assignment", (word,)))
            else:
                words.append(word)
                self._doubt(not takes_words)
            is_first = False
        self._doubt(self.text.startswith("(", self.at))  # a function, an array or a pattern
        self.found += [Simple("command", tuple(words))] if words else []

    def _loop(self) -> bool:
        """Reads what follows `for`, and says whether it understood."""
        self.skip_blanks()
        if (name := self.word()) is None or not re.fullmatch(NAME, name.shown):
            return False
        if not re.fullmatch("[a-z][a-z0-9]*", name.shown):  # programs obey no variable with such a name
            self.found.append(
                Simple("assignment", (Word(f"{name.text}=", f"{name.text}=$…", "to one word"),))
            )
        self.skip_blanks()
        if (word := self.word()) is None or word.shown != "in":
            return word is None or word.shown == "do"
        while self.skip_blanks() and self.word():
            pass
        return True

    def _redirection(self, operator: re.Match[str]) -> None:
        self.skip_blanks()
        kind, target = operator[2] or ">", self.word()
        self._doubt(target is None or len(operator[1] or "") > 1)
        if target is None or kind in ("<&", ">&"):  # anything but a descriptor would be expanded twice
            self._doubt(not (target and re.fullmatch("[0-9]|-", target.shown)))
        elif kind.startswith("<<"):
            self.found.append(Simple("redirection", (Word("<<", "<<"),)))
            if kind != "<<<":
                self._doubt(not re.fullmatch("[A-Za-z0-9_]+", target.shown))
                self._documents.append((target, kind == "<<-", self.depth))
        elif target.shown != "/dev/null":
            sign = "<" if kind == "<" else ">"
            self.found.append(Simple("redirection", (Word(sign, sign), target)))

    def _read_documents(self, in_brackets: bool) -> None:
        documents, self._documents = self._documents, []
        for end, strips_tabs, depth in documents:
            lines = []
            while self.at < len(self.text):
                line, self.at = self._line(), min(self.at + 1, len(self.text))
                if (line.lstrip("\t") if strips_tabs else line) == end.text:
                    break
                lines.append(line)
            body = "\n".join([*lines, ""])
            self._doubt(depth != self.depth or (in_brackets and ")" in body))
            if end.is_bare:
                self._doubt("\\\n" in body)
                inner = Reader(body, self.depth)
                while inner.at < len(body):
                    inner._quoted(_Spelling([], []))
                self._include(inner)

    def _include(self, inner: "Reader") -> None:
        self.found += inner.found
        self._doubt(inner.is_unsure)

    def word(self) -> Word | None:
        """None at an operator, a comment or the end."""
        start, word, brace = self.at, _Spelling([], []), -1
        if self.text.startswith("#", start):
            return None
        while not self._ends():
            if plain := self._take(_PLAIN):
                if brace < 0 and "{" in plain[0]:
                    brace = sum(map(len, word.known)) + plain[0].index("{")
                self._plain(word, plain[0])
            elif self.text[self.at] in "$`":
                self._expansion(word, is_quoted=False)
            else:
                self._quote_or_process(word)
        if self.at == start:
            return None
        raw, text, shown = self.text[start : self.at], "".join(word.known), "".join(word.shown)
        self._doubt(raw[0] + raw[-1] == "{}" and self.text.startswith(("<", ">"), self.at))  # {fd}>file
        if brace >= 0 and ("," in raw or ".." in raw):
            return Word(text[:brace], shown, "to any number", word.is_bare)
        if raw[0] == "~" and not raw.startswith("~/"):
            return Word("", shown, "to any number", word.is_bare)
        shown = f"\\{shown}" if shown.startswith("~") and raw[0] != "~" else shown
        return Word(text, shown or "''", word.expands, word.is_bare)

    def _plain(self, word: _Spelling, text: str) -> None:
        glob = None if text in ("[", "[[") and not word.shown and self._ends() else re.search(r"[*?[]", text)
        word.add(text[: glob.start()] if glob else text, is_quoted=False)
        if glob:
            word.expand(text[glob.start() :], splits=True)

    def _ends(self) -> bool:
        return bool(_WORD_END.match(self.text, self.at))

    def _quote_or_process(self, word: _Spelling) -> None:
        char, self.at = self.text[self.at], self.at + 1
        if char == "'":
            word.add(self._closed_by("'"))
        elif char == '"':
            word.add("")
            self._doubt(not self._quoted(word))
        elif char == "\\":
            following = self.text[self.at : self.at + 1]
            self.at += len(following)
            if following in ("", "\n"):  # it could join the halves of an operator or a keyword
                self.is_unsure = True
                self._take(_CONTINUATIONS)
            else:
                word.add(following)
        else:  # <(...) or >(...)
            self.at += 1
            self._brackets()
            word.expand("$(…)", splits=False)

    def _quoted(self, word: _Spelling) -> bool:
        """Reads up to a double quote, and says whether there was one."""
        while self.at < len(self.text):
            char, following = self.text[self.at], self.text[self.at + 1 : self.at + 2]
            if plain := self._take(_QUOTED):
                word.add(plain[0])
            elif char == "\\":
                word.add("" if following == "\n" else following if following in '$`"\\' else char + following)
                self.at += 1 + len(following)
            elif char == '"':
                self.at += 1
                return True
            else:
                self._expansion(word, is_quoted=True)
        return False

    def _expansion(self, word: _Spelling, *, is_quoted: bool) -> None:
        if found := self._take(_NUMBER):
            word.expand(found[0].replace(" ", ""), splits=False)
        elif found := self._take(_VARIABLE):
            word.expand(found[0].replace(" ", "\\ "), splits=not is_quoted or "@" in found[0])
        elif not is_quoted and (found := self._take(_ANSI)):
            self._doubt("\\'" in found[0])  # a plain sh ends the quote there
            word.expand("$…", splits=False)
        elif self.text.startswith("$(", self.at):
            self.at += 2
            self._brackets()
            word.expand("$(…)", splits=not is_quoted)
        elif self.text.startswith("`", self.at):
            self.at += 1
            inner = Reader(self._closed_by("`"), self.depth)
            inner.read()
            self._include(inner)
            self._doubt("\\" in inner.text)
            word.expand("$(…)", splits=not is_quoted)
        else:
            self.at += 1
            following = self.text[self.at : self.at + 2]
            if following.startswith(("{", "[", "\\\n")) or (following[:1] in ("'", '"') and not is_quoted):
                self.is_unsure = True
                word.expand("$", splits=True)
            else:
                word.add("$", is_quoted=is_quoted)
