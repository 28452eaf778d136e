"""Each study's tasks, from reasoning-gym's seeded generators, and its arms."""

from dataclasses import dataclass
from typing import Any

import reasoning_gym

NUMBER = r"-?\d[\d,]*(?:\.\d+)?"
FIRST_WORD = r"\A\W*([\w'-]+)"


def _sum(terms: int, digits: int) -> tuple[str, dict[str, int]]:
    return "chain_sum", {"min_terms": terms, "max_terms": terms, "min_digits": digits, "max_digits": digits}


LEGS = "leg_counting", {"min_animals": 3, "max_animals": 3}
NEEDLE = "needle_haystack", {"min_num_statements": 150, "max_num_statements": 150}


@dataclass(frozen=True)
class Study:
    generators: tuple[tuple[str, dict[str, int]], ...]  # they take turns
    size: int
    extract: str
    arms: tuple[str, ...] = ()  # functions in arms.py. With none, the config's routing gives them

    def entries(self, seed: int, size: int) -> list[tuple[Any, dict[str, Any]]]:
        """Each with its dataset. A task's own seed is the study's plus its index."""
        sets = [
            reasoning_gym.create_dataset(name, size=size, seed=seed, **more) for name, more in self.generators
        ]
        return [(sets[index % len(sets)], sets[index % len(sets)][index]) for index in range(size)]


STUDIES = {
    "deliberation": Study((_sum(3, 3), LEGS), 28, NUMBER, ("recheck", "vote", "critic")),
    "critic": Study((_sum(3, 3), LEGS), 28, NUMBER, ("recheck_twice", "critic")),
    "long": Study((NEEDLE,), 14, FIRST_WORD, ("whole", "map_reduce")),
    "routing": Study((_sum(2, 2), _sum(4, 3)), 32, NUMBER),
}
