"""Changed copies of frozen values. A fold does little else, so these are tuned."""

from collections.abc import Callable
from typing import Any, TypeVar

import attrs
from pyrsistent import PVector
from pyrsistent._pvector import python_pvector

R = TypeVar("R")
LONG_VECTOR = 512
_copiers: dict[type, Callable[[Any], Any]] = {}


def replace(record: R, **changes: Any) -> R:
    """`attrs.evolve` at a tenth of the cost, for classes with no converters or validators."""
    cls = type(record)
    copy: R = (_copiers.get(cls) or _make_copier(cls))(record)
    for name in changes:
        setattr(copy, name, changes[name])
    copy.__class__ = cls  # frozen from here on
    return copy


def _make_copier(cls: type) -> Callable[[Any], Any]:
    """A frozen class pays a call for each field that it sets. A subclass that is not frozen does not."""
    thawed = {"__slots__": (), "__setattr__": object.__setattr__, "__delattr__": object.__delattr__}
    scope: dict[str, Any] = {"new": object.__new__, "Thawed": type(cls.__name__, (cls,), thawed)}
    fields = "".join(f"copy.{field.name} = record.{field.name}; " for field in attrs.fields(cls))
    exec(f"def copier(record): copy = new(Thawed); {fields}return copy", scope)
    _copiers[cls] = scope["copier"]
    return _copiers[cls]


def appended(vector: PVector[R], item: R) -> PVector[R]:
    """The garbage collector walks all of each new C vector, which is quadratic. So long ones are Python's."""
    if len(vector) == LONG_VECTOR:
        vector = python_pvector(vector)  # type: ignore[no-untyped-call]
    return vector.append(item)


def span(vector: PVector[R], start: int, stop: int | None = None) -> list[R]:
    """A slice that costs its own length. A long vector's own would copy the whole first."""
    return [vector[index] for index in range(*slice(start, stop).indices(len(vector)))]
