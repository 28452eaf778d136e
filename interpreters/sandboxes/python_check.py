"""Finds, without running a Python script, what the sandbox would refuse.

Whether a name, module or statement exists is asked of the sandbox itself, so no list here can go stale.
"""

import ast
import builtins
import warnings
from collections.abc import Callable, Iterator
from functools import cache

from conjure.effects.programs.workflow_requests import ScriptError, parse

API = frozenset({"agent", "args", "budget", "finding", "log", "parallel", "phase", "pipeline", "workflow"})
_AWAITED = ("agent", "parallel", "pipeline", "workflow")

Attempt = Callable[[str], ScriptError | None]  # runs a snippet in the sandbox, and gives its error


def find_problems(source: str, attempt: Attempt) -> list[ScriptError]:
    # The sandbox compiles all of a snippet before it runs the first line.
    compiled = attempt(f"raise SystemExit('compiled')\n{source}")
    problems = []
    if compiled and compiled.problem != "SystemExit: compiled":
        problems.append(ScriptError(compiled.problem, compiled.line and compiled.line - 1))
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return problems  # the sandbox's own parser has the last word
    attempt = cache(attempt)
    bound = {name for node in nodes for name in _binds(node)}
    modules = {
        alias.asname or alias.name: alias.name
        for node in nodes
        if isinstance(node, ast.Import)
        for alias in node.names
        if not attempt(f"import {alias.name} as _module")
    }
    for node in nodes:
        for problem in (*_missing(node, bound, modules, attempt), *_misused(node, bound)):
            problems.append(ScriptError(problem, getattr(node, "lineno", None)))
    return sorted(problems, key=lambda problem: problem.line or 0)


def _binds(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.MatchMapping(rest=str(name)):
            yield name
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
        case _ if isinstance(defined := getattr(node, "name", None), str):
            yield defined


def _missing(node: ast.AST, bound: set[str], modules: dict[str, str], attempt: Attempt) -> Iterator[str]:
    match node:
        case ast.Import() | ast.ImportFrom() if error := attempt(ast.unparse(node)):
            yield error.problem
        case ast.Name(id="open") if "open" not in bound:
            yield "a script cannot open files: ask an agent to read them"
        case ast.Name(id=name) if name not in bound and name not in API and attempt(f"{name}\nNone"):
            known = hasattr(builtins, name)
            yield f"the sandbox has no '{name}'" if known else f"NameError: name '{name}' is not defined"
        case ast.Attribute(value=ast.Name(id=name), attr=attr) if name in modules:
            if attempt(f"import {modules[name]} as _module\n_module.{attr}\nNone"):
                yield f"the sandbox has no {modules[name]}.{attr}"
        case ast.ClassDef(bases=bases):
            for base in bases:
                if isinstance(base, ast.Name) and base.id not in bound and base.id != "object":
                    yield f"a class can inherit only from the script's own classes, not from {base.id}"
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="gather"), keywords=[_, *_]):
            if modules.get(name) == "asyncio":
                yield "asyncio.gather() takes no options here. A failed agent gives None and raises nothing"


def _misused(node: ast.AST, bound: set[str]) -> Iterator[str]:
    match node:
        case ast.Expr(value=ast.Call(func=ast.Name(id=name))) if name in _AWAITED and name not in bound:
            yield f"{name}() is never awaited: put `await` before it"
        case ast.Call(func=ast.Name(id="agent"), keywords=keywords) if "agent" not in bound:
            try:
                parse("agent", "", ["?"], {k.arg: None for k in keywords if k.arg and k.arg != "prompt"})
            except ScriptError as error:
                yield error.problem
        case ast.Call(func=ast.Name(id="pipeline"), args=[_, *stages]) if "pipeline" not in bound:
            for stage in stages:
                if isinstance(stage, ast.Lambda) and not stage.args.vararg and len(stage.args.args) < 3:
                    yield "a pipeline stage is called with (previous, item, index): write `lambda x, *_: ...`"
