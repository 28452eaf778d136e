"""Regular expressions from a model or a server, matched within a number of steps.

Python's matcher can take exponential time and cannot be stopped. Rust's is linear, and takes the small
patterns that need no backtracking. The rest run here, on Python's own parse. A library's backtrack limit
would not do, since it leaves out the scan inside each try: under one, `(?=.*x)y` is still quadratic.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any

from conjure.support.steps import Steps, TooCostly

# Private, and so untyped, but the only way to read a pattern just as `re` does.
_parser: Any = import_module("re._parser")
_compiler: Any = import_module("re._compiler")

MAX_LINEAR_SIZE = 400  # Rust's worst case is the text's length times this size
MAX_STATES = 1_000_000  # bounds the memory of one match
MAX_NESTING = 50
MAX_PATTERN_CHARS = 50_000  # Python's parser is quadratic in alternatives that begin alike
_CHARACTERS = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")
Node = tuple[Any, ...]  # a kind, the node that follows, and what that kind needs
Marks = tuple[int, ...]  # where each group began and ended, or -1


class Patterns:
    """Those of one check, which pays once to prepare each."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.prepared: dict[str, _Pattern] = {}

    def parse(self, source: str) -> "_Pattern":
        """Raises re.error if it is not a regular expression."""
        if len(source) > MAX_PATTERN_CHARS:
            raise TooCostly(f"a pattern is longer than {MAX_PATTERN_CHARS:,} characters")
        self.steps.spend(10 + 3 * len(source))
        try:
            return _parsed(source)
        except RecursionError:
            raise re.error("it is nested too deeply") from None

    def search(self, source: str, text: str) -> bool:
        if (pattern := self.prepared.get(source)) is None:
            pattern = self.prepared[source] = self.parse(source)
            self.steps.spend(pattern.cost)
        try:
            if pattern.linear:
                self.steps.spend(2 + len(text) * pattern.size // 200)
                return pattern.linear(text)
            return _match(pattern.start, text, 0, pattern.no_marks, self.steps) is not None
        except TooCostly:
            raise TooCostly(f"the pattern {source[:80]!r} takes too many steps") from None


class _Pattern:
    def __init__(self, source: str) -> None:
        self.source, self.tree = source, _parser.parse(source)
        self.kinds: set[str] = set()
        self.cost = 0  # of compiling it
        self.size = self._measure(self.tree, 0)
        self.is_small = self.size <= MAX_LINEAR_SIZE
        self.cost += (300 + 20 * self.size) * self.is_small
        has_references = any(kind.startswith("GROUPREF") for kind in self.kinds)
        self.no_marks: Marks = (-1, -1) * self.tree.state.groups * has_references

    def _measure(self, items: Any, depth: int) -> int:
        """Its size with each repeat written out. A wide class of characters counts for many."""
        if depth > MAX_NESTING:
            raise re.error("it is nested too deeply")
        total = 1
        for op, arg in items:
            self.kinds.add(op.name)
            size = 1 + sum(self._measure(part, depth + 1) for part in _parts(arg))
            if op.name == "IN":
                width = sum(value[1] - value[0] for kind, value in arg if kind.name == "RANGE")
                size += width // 2000 + sum(20 if kind.name == "CATEGORY" else 1 for kind, _ in arg)
                self.cost += min(width, 65536 * len(arg)) // 4
            elif op.name in _REPEATS:
                size *= max(1, arg[0] if arg[1] == _parser.MAXREPEAT else arg[1])
            elif op.name.startswith("ASSERT") and arg[0] < 0 and len(set(arg[1].getwidth())) > 1:
                raise re.error("look-behind requires fixed-width pattern")
            self.cost += 40
            total += size
        return total

    @cached_property
    def linear(self) -> Callable[[str], bool] | None:
        from pydantic_core import SchemaError, SchemaValidator, core_schema

        if not self.is_small or "POSSESSIVE_REPEAT" in self.kinds:  # Rust reads `a++` as `(a+)+`
            return None
        try:
            return SchemaValidator(core_schema.str_schema(pattern=self.source)).isinstance_python
        except SchemaError:  # it has look-around or back-references
            return None

    @cached_property
    def start(self) -> Node:
        first = self._link(self.tree, ("done", None), self.tree.state.flags)
        is_anchored = self.source.startswith("^") and self.tree[0][0].name == "AT"
        return first if is_anchored else ("run", first, re.compile("(?s).*").match, 0, _parser.MAXREPEAT, 1)

    def _link(self, items: Any, then: Node, flags: int) -> Node:
        for op, arg in reversed(items):
            then = self._node(op, arg, then, flags)
        return then

    def _node(self, op: Any, arg: Any, then: Node, flags: int) -> Node:
        def alone(items: Any) -> Node:
            return self._link(items, ("done", None), flags)

        match op.name:
            case "BRANCH":
                return "either", None, [self._link(part, then, flags) for part in reversed(arg[1])]
            case "SUBPATTERN":
                group, flags = arg[0], _compiler._combine_flags(flags, arg[1], arg[2])
                if not (group and self.no_marks):
                    return self._link(arg[3], then, flags)
                return "mark", self._link(arg[3], ("mark", then, 2 * group + 1), flags), 2 * group
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = arg
                order = -1 if op.name == "MAX_REPEAT" else 1
                if len(body) == 1 and body[0][0].name in _CHARACTERS:
                    scan = _compiled((_parser.MAX_REPEAT, (0, most, body)), flags)
                    return "run", then, scan, least, most, order
                linked: list[Node] = []  # the body leads back to the loop that holds it
                loop = ("loop", then, linked, least, most, order)
                linked.append(self._link(body, loop, flags))
                return "enter", loop
            case "POSSESSIVE_REPEAT":
                return "atomic", then, alone([(_parser.MAX_REPEAT, arg)])
            case "ATOMIC_GROUP":
                return "atomic", then, alone(arg)
            case "ASSERT" | "ASSERT_NOT":
                return "look", then, alone(arg[1]), arg[1].getwidth()[0] * (arg[0] < 0), op.name == "ASSERT"
            case "GROUPREF":
                return "again", then, 2 * arg, str.lower if flags & re.IGNORECASE else str
            case "GROUPREF_EXISTS":
                return (
                    "if",
                    self._link(arg[1], then, flags),
                    2 * arg[0],
                    self._link(arg[2] or (), then, flags),
                )
        if arg is _parser.AT_END and not flags & re.MULTILINE:  # JSON Schema's `$` allows no newline after it
            arg = _parser.AT_END_STRING
        return "test", then, _compiled((op, arg), flags)


_parsed = lru_cache(256)(_Pattern)


def _parts(arg: Any) -> Iterator[Any]:
    if isinstance(arg, _parser.SubPattern):
        yield arg
    elif isinstance(arg, tuple | list):
        for item in arg:
            yield from _parts(item)


def _compiled(item: Any, flags: int) -> Any:
    """One character, a run of such, or an edge: nothing that `re` could backtrack in."""
    state = _parser.State()
    state.flags = flags
    return _compiler.compile(_parser.SubPattern(state, [item])).match


def _match(start: Node, text: str, position: int, marks: Marks, steps: Steps) -> tuple[int, Marks] | None:
    """Where the first match from `position` ends. A choice that has failed once is not tried again."""
    tried: set[Any] = set()
    # A node, the positions to try it at, the rounds done of each open loop, and the marks.
    todo: list[tuple[Node, Any, tuple[int, ...], Marks]] = [(start, (position,), (), marks)]
    price = 1 + len(marks) // 16
    while todo:
        node, places, rounds, marks = todo.pop()
        if len(places) > 1:
            todo.append((node, places[1:], rounds, marks))
        at = places[0]
        while True:
            steps.spend(price)
            kind, then = node[0], node[1]
            if kind in ("run", "loop", "either"):
                if (state := (id(node), at, rounds, marks)) in tried:
                    break
                tried.add(state)
                steps.spend(price)
                if len(tried) > MAX_STATES // price:
                    raise TooCostly
            if kind == "test":
                if not (found := node[2](text, at)):
                    break
                at = found.end()
            elif kind == "run":
                end = node[2](text, at).end()
                steps.spend((end - at) // 50)
                if ends := range(at + node[3], end + 1)[:: node[5]]:
                    todo.append((then, ends, rounds, marks))
                break
            elif kind == "either":
                steps.spend(len(node[2]) // 2)
                todo += [(option, (at,), rounds, marks) for option in node[2]]
                break
            elif kind == "enter":
                rounds = (*rounds, 0)
            elif kind == "loop":
                _, _, (body,), least, most, order = node
                done, outer = rounds[-1], rounds[:-1]
                # With no upper bound, rounds past the least are all alike, and so are tried once.
                count = min(done + 1, least) if most == _parser.MAXREPEAT else done + 1
                options = [(body, (at,), (*outer, count), marks)] * (done < most)
                todo += (options + [(then, (at,), outer, marks)] * (done >= least))[::order]
                break
            elif kind == "mark":
                marks = (*marks[: node[2]], at, *marks[node[2] + 1 :])
            elif kind == "look":
                inner = _match(node[2], text, at - node[3], marks, steps) if at >= node[3] else None
                if bool(inner) != node[4]:
                    break
                marks = inner[1] if inner else marks
            elif kind == "atomic":
                if not (inner := _match(node[2], text, at, marks, steps)):
                    break
                at, marks = inner
            elif kind == "again":
                begin, end = marks[node[2] : node[2] + 2]
                steps.spend(abs(end - begin) // 100)
                if not 0 <= begin <= end or node[3](text[at : at + end - begin]) != node[3](text[begin:end]):
                    break
                at += end - begin
            elif kind == "if":
                then = then if marks[node[2] + 1] >= 0 else node[3]
            else:
                return at, marks
            node = then
    return None
