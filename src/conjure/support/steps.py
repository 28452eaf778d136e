"""A bound on work that an outside schema asks for. It counts steps, since verify must get the same answer."""

TOO_DEEP = "it refers to itself without end, or is nested too deeply"


class TooCostly(Exception):
    """The work was given up, so nothing is known of its result."""


class Steps:
    """A step is about a microsecond. What is spent never depends on a cache, a clock or a hash's order."""

    def __init__(self, allowed: int) -> None:
        self.left = allowed

    def spend(self, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise TooCostly("it takes too many steps")
