"""JSON Schema, applied within a number of steps that grows with the value's size.

The keywords and their messages are jsonschema's. The walk from one subschema to the next is ours, so that
every step is counted, and so are the keywords in which jsonschema does work that could not be counted.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing.jsonschema import lookup_recursive_ref, specification_with

from conjure.support.patterns import Patterns
from conjure.support.steps import TOO_DEEP, Steps, TooCostly

BASE_STEPS = 1_000_000
STEPS_PER_BYTE = 5
# A reply's worth of value gets more, which a union of many branches needs.
REPLY_BYTES, MORE_PER_REPLY_BYTE = 250_000, 20
MAX_FRAMES = 700  # it comes before Python's own limit, whose place depends on the caller
MAX_MESSAGE_CHARS = 400
Errors = Iterator[ValidationError]


def errors_in(value: Any, schema: Any) -> list[ValidationError]:
    """Every way in which a value departs from a schema, or only the first if to find all costs too much."""
    check = _Check(value, schema)
    if (first := next(check.errors(), None)) is None:
        return []
    check.explains = True
    try:
        return list(check.errors())
    except TooCostly:
        return [first]


def first_fault(schema: Any) -> ValidationError | None:
    """The first way in which a schema breaks its own draft's rules."""
    dialect = validators.validator_for(schema, Draft202012Validator)
    return next(_Check(schema, dialect.META_SCHEMA, reads_patterns=True).errors(), None)


class _Check:
    def __init__(self, value: Any, schema: Any, *, reads_patterns: bool = False) -> None:
        size = len(json.dumps(value, default=str))
        self.steps = Steps(BASE_STEPS + STEPS_PER_BYTE * size + MORE_PER_REPLY_BYTE * min(size, REPLY_BYTES))
        self.value, self.schema, self.reads_patterns = value, schema, reads_patterns
        self.dialect = _dialect(validators.validator_for(schema, Draft202012Validator))
        self.patterns = Patterns(self.steps)
        self.choices: dict[int, set[Any]] = {}  # of each `enum`, by its id
        self.explains = False  # whether a union gathers why each of its branches failed

    def errors(self) -> Errors:
        return _Scope(self, self.schema, self.dialect, None, 0).errors(self.value)

    @cached_property
    def resolver(self) -> Any:
        """It knows the drafts' own schemas, and fetches nothing."""
        root = self.dialect.specification.create_resource(self.schema)
        registry = REGISTRY.with_resource(uri := root.id() or "", root)
        with suppress(AttributeError, TypeError, ValueError):  # pointers work even if a part is malformed
            registry = registry.crawl()  # else each look-up of an anchor would
        return registry.resolver(uri)

    def hashable(self, value: Any) -> Any:
        """Equal just when JSON Schema says so: 1 is 1.0, and is not true."""
        self.steps.spend(1 + (len(value) // 1000 if isinstance(value, str) else 0))
        if isinstance(value, dict):
            return frozenset(zip(value, map(self.hashable, value.values()), strict=True))
        if isinstance(value, list | tuple):
            return tuple(map(self.hashable, value))
        if isinstance(value, int | float):  # as bytes, since numbers can be picked whose hashes collide
            return repr(int(value) if isinstance(value, float) and value.is_integer() else value).encode()
        return value


class _Dialect:
    def __init__(self, stock: Any) -> None:
        self.stock, self.types = stock, stock.TYPE_CHECKER
        self.keywords = {name: _KEYWORDS.get(name, keyword) for name, keyword in stock.VALIDATORS.items()}
        self.specification = specification_with(stock.ID_OF(stock.META_SCHEMA))
        self.ref_stands_alone = "dependentSchemas" not in self.keywords  # up to draft 7


_dialect = cache(_Dialect)


class _Scope:
    """One subschema, at one place in the walk. It is the `validator` that jsonschema's keywords are given."""

    def __init__(self, check: _Check, schema: Any, dialect: _Dialect, resolver: Any, depth: int) -> None:
        self.check, self.schema, self.dialect = check, schema, dialect
        self.resolver, self.depth = resolver, depth
        self.is_type = dialect.types.is_type

    def evolve(self, schema: Any, resolver: Any = None, frames: int = 3) -> "_Scope":
        """`frames` is what entering it adds to Python's stack."""
        self.check.steps.spend(1)
        if self.depth > MAX_FRAMES:
            raise TooCostly(TOO_DEEP)
        dialect = self.dialect
        if isinstance(schema, dict):
            if resolver is None and ("$id" in schema or "id" in schema):
                resource = dialect.specification.create_resource(schema)
                self.check.steps.spend(20 + len(resource.id() or ""))
                resolver = (self.resolver or self.check.resolver).in_subresource(resource)
            if "$schema" in schema:
                self.check.steps.spend(len(schema["$schema"]) // 10)
                dialect = _dialect(validators.validator_for(schema, dialect.stock))
        return _Scope(self.check, schema, dialect, resolver or self.resolver, self.depth + frames)

    def follow(self, keyword: str) -> "_Scope":
        resolver, reference = self.resolver or self.check.resolver, self.schema[keyword]
        is_dynamic = keyword == "$recursiveRef" or not reference.startswith("#/")
        self.check.steps.spend(10 + len(reference) // 2 + self.depth // 2 * is_dynamic)
        found = lookup_recursive_ref(resolver) if keyword == "$recursiveRef" else resolver.lookup(reference)
        return self.evolve(found.contents, found.resolver, 1)

    def is_valid(self, value: Any) -> bool:
        explains, self.check.explains = self.check.explains, False
        is_valid = next(self.errors(value), None) is None
        self.check.explains = explains
        return is_valid

    def descend(self, instance: Any, schema: Any, path: Any = None, schema_path: Any = None) -> Errors:
        return self.evolve(schema, None, 2).errors(instance, path, schema_path)

    def errors(self, value: Any, path: Any = None, schema_path: Any = None) -> Errors:
        schema, spend = self.schema, self.check.steps.spend
        if schema is False:
            yield self._filled(ValidationError(f"False schema does not allow {value!r}"), None, value)
        if isinstance(schema, bool):
            spend(1)
            return
        spend(1 + len(schema))
        for name in ("$ref",) if self.dialect.ref_stands_alone and "$ref" in schema else schema:
            if (keyword := self.dialect.keywords.get(name)) is None:
                continue
            if isinstance(given := schema[name], list | dict) and name != "enum":
                lists = given.values() if name.startswith("dependen") and isinstance(given, dict) else ()
                spend((len(given) + sum(len(one) for one in lists if isinstance(one, list))) // 4)
            errors: Iterable[Any] = keyword(self, given, value, schema) or ()
            for error in errors:
                spend(1)
                if error._type_checker is _UNSET:  # it is new
                    self._filled(error, name, value)
                if name not in ("if", "$ref"):
                    error.relative_schema_path.appendleft(name)
                if path is not None:
                    error.relative_path.appendleft(path)
                if schema_path is not None:
                    error.relative_schema_path.appendleft(schema_path)
                yield error

    def _filled(self, error: Any, name: str | None, value: Any) -> ValidationError:
        """A message quotes the whole value, so its length is paid for. So is the ranking of the error."""
        kinds = self.schema.get("type", ()) if name else ()
        self.check.steps.spend(8 + self.depth // 4 + len(error.message) // 30 + len(kinds))
        error.message, error.args = error.message[:MAX_MESSAGE_CHARS], ()
        known = {"validator": name, "validator_value": name and self.schema[name], "schema": self.schema}
        error._set(type_checker=self.dialect.types, instance=value, **known)
        return error  # type: ignore[no-any-return]

    def matches(self, patterns: Iterable[str], key: str) -> bool:
        return any(self.check.patterns.search(pattern, key) for pattern in patterns)

    def evaluated(self, value: Any, *, by_others: bool = False) -> set[Any]:
        """The keys or indexes of a value that this schema, or one applied in its place, has a rule for."""
        if isinstance(schema := self.schema, bool):
            return set()
        self.check.steps.spend(5 + len(value))
        rest = "unevaluatedProperties" if isinstance(value, dict) else "unevaluatedItems"
        if rest in schema and not by_others:
            return set(value if isinstance(value, dict) else range(len(value)))
        found = self._evaluated_here(value)
        parts = [part for name in ("allOf", "anyOf", "oneOf") for part in schema.get(name, ())]
        if "if" in schema:
            holds = self.evolve(schema["if"]).is_valid(value)
            parts += [schema["if"], schema.get("then", True)] if holds else [schema.get("else", True)]
        if isinstance(value, dict):
            parts += [
                schema["dependentSchemas"][key] for key in value if key in schema.get("dependentSchemas", ())
            ]
        for part in parts:
            if (scope := self.evolve(part)).is_valid(value):
                found |= scope.evaluated(value)
        for name in _REFERENCES:
            if name in schema and name in self.dialect.keywords:
                found |= self.follow(name).evaluated(value)
        return found

    def _evaluated_here(self, value: Any) -> set[Any]:
        schema = self.schema
        if isinstance(value, dict):
            if "additionalProperties" in schema:
                return set(value)
            named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
            return {key for key in value if key in named or self.matches(patterns, key)}
        fixed = schema.get("items", schema.get("prefixItems", []))
        if not isinstance(fixed, list) or ("items" in schema and "additionalItems" in schema):
            return set(range(len(value)))
        wanted = enumerate(value) if "contains" in schema else ()
        held = {index for index, item in wanted if self.evolve(schema["contains"]).is_valid(item)}
        return held.union(range(min(len(fixed), len(value))))


def _listed(extras: list[Any]) -> str:
    return f"{', '.join(map(repr, extras))} {'was' if len(extras) == 1 else 'were'}"


def _reference(name: str) -> Callable[..., Errors]:
    return lambda scope, _, value, schema: scope.follow(name).errors(value)


def _union(name: str) -> Callable[..., Errors]:
    def keyword(scope: _Scope, branches: list[Any], value: Any, schema: Any) -> Errors:
        """To gather every branch's errors is exponential in a recursive union, so that comes second."""
        fitting = []
        for branch in branches:
            if scope.evolve(branch).is_valid(value):
                fitting.append(branch)
                if name == "anyOf":
                    return
        if len(fitting) > 1:
            shown = ", ".join(map(repr, [*fitting[1:], fitting[0]]))
            yield ValidationError(f"{value!r} is valid under each of {shown}")
        elif not fitting:
            context: list[ValidationError] = []
            for index, branch in enumerate(branches if scope.check.explains else ()):
                context += scope.descend(value, branch, schema_path=index)
            yield ValidationError(f"{value!r} is not valid under any of the given schemas", context=context)

    return keyword


def _pattern(scope: _Scope, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not scope.matches([pattern], value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _format(scope: _Scope, name: str, value: Any, schema: Any) -> Errors:
    if scope.check.reads_patterns and name == "regex" and isinstance(value, str):
        try:
            scope.check.patterns.parse(value)
        except re.error:
            yield ValidationError(f"{value!r} is not a 'regex'")


def _pattern_properties(scope: _Scope, parts: dict[str, Any], value: Any, schema: Any) -> Errors:
    for pattern, part in parts.items() if isinstance(value, dict) else ():
        for key in value:
            if scope.matches([pattern], key):
                yield from scope.descend(value[key], part, key, pattern)


def _additional_properties(scope: _Scope, part: Any, value: Any, schema: Any) -> Errors:
    if not isinstance(value, dict):
        return
    scope.check.steps.spend(len(value))
    named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    extras = [key for key in value if key not in named and not scope.matches(patterns, key)]
    if part is not False:
        for key in extras:
            yield from scope.descend(value[key], part, key)
    elif extras and "patternProperties" in schema:
        keys, known = (", ".join(map(repr, sorted(names))) for names in (extras, patterns))
        verb = "does" if len(extras) == 1 else "do"
        yield ValidationError(f"{keys} {verb} not match any of the regexes: {known}")
    elif extras:
        yield ValidationError(f"Additional properties are not allowed ({_listed(sorted(extras))} unexpected)")


def _unevaluated_properties(scope: _Scope, part: Any, value: Any, schema: Any) -> Errors:
    if not isinstance(value, dict):
        return
    known, rule = scope.evaluated(value, by_others=True), scope.evolve(part)
    if extras := [key for key in value if key not in known and not rule.is_valid(value[key])]:
        yield ValidationError(
            f"Unevaluated properties are not allowed ({_listed(sorted(extras))} unexpected)"
            if part is False
            else "Unevaluated properties are not valid under the given schema "
            f"({_listed(extras)} unevaluated and invalid)"
        )


def _unevaluated_items(scope: _Scope, part: Any, value: Any, schema: Any) -> Errors:
    if not isinstance(value, list):
        return
    known, rule = scope.evaluated(value, by_others=True), scope.evolve(part)
    if extras := [item for index, item in enumerate(value) if index not in known and not rule.is_valid(item)]:
        yield ValidationError(f"Unevaluated items are not allowed ({_listed(extras)} unexpected)")


def _unique_items(scope: _Scope, is_wanted: bool, value: Any, schema: Any) -> Errors:
    if is_wanted and isinstance(value, list) and len(set(map(scope.check.hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _enum(scope: _Scope, choices: list[Any], value: Any, schema: Any) -> Errors:
    check = scope.check
    if id(choices) not in check.choices:
        check.choices[id(choices)] = set(map(check.hashable, choices))
    if check.hashable(value) not in check.choices[id(choices)]:
        yield ValidationError(f"{value!r} is not one of {choices!r}")


def _const(scope: _Scope, wanted: Any, value: Any, schema: Any) -> Errors:
    if scope.check.hashable(value) != scope.check.hashable(wanted):
        yield ValidationError(f"{wanted!r} was expected")


_UNSET = ValidationError("").schema
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_KEYWORDS: dict[str, Callable[..., Errors]] = {
    **{name: _reference(name) for name in _REFERENCES},
    **{name: _union(name) for name in ("anyOf", "oneOf")},
    "pattern": _pattern,
    "format": _format,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "unevaluatedItems": _unevaluated_items,
    "uniqueItems": _unique_items,
    "enum": _enum,
    "const": _const,
}
