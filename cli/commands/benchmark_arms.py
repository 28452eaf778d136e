"""From the arguments of `conjure benchmark` to its arms, and the one budget that they share."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from attrs import evolve

from conjure.cli.commands import workflow_function
from conjure.cli.commands.workflow import read_script
from conjure.cli.common.launch import Flags, config_to_run, ready_to_start, runnable_config
from conjure.interpreters.benchmarks.arms import Arm, on_model, own_model, routing_arms, routing_of
from conjure.interpreters.config.model import Config
from conjure.interpreters.runtime import overrides
from conjure.interpreters.sandboxes.opening import check
from conjure.support.errors import ConfigError

MAX_ARMS = 32


def home_config(targets: Sequence[Path], path: Path | None) -> Config:
    """For scripts, functions and checks: the one given, or else the first among the arms."""
    return config_to_run(path or next((target for target in targets if not _is_program(target)), None))


def read_arms(
    targets: Sequence[Path], home: Config, models: Sequence[str], env: Mapping[str, str]
) -> list[Arm]:
    named = [_arm(target, home) for target in targets] or [_config_arm(home.path)]
    alike = Counter(arm.name for arm in named)
    if len(named) > 1:
        pairs = zip(named, targets, strict=True)
        named = [evolve(arm, name=str(target)) if alike[arm.name] > 1 else arm for arm, target in pairs]
    if models:
        arms = [
            evolve(arm, name=_name(arm.name, model, named, models), config=on_model(arm.config, model, env))
            for arm in named
            for model in models
        ]
    elif len(named) == 1 and "cheap" in routing_of(named[0].config):
        arms = routing_arms(named[0].config, env)
    else:
        arms = named
    if twice := [name for name, times in Counter(arm.name for arm in arms).items() if times > 1]:
        raise ConfigError(f"{twice[0]} is given twice. To try an arm more than once, use --repeats.")
    if len(arms) > MAX_ARMS:
        raise ConfigError(f"That is {len(arms):,} arms, and the most is {MAX_ARMS}.")
    return arms


def _name(arm: str, model: str, arms: Sequence[Arm], models: Sequence[str]) -> str:
    return arm if len(models) == 1 else model if len(arms) == 1 else f"{arm}@{model}"


def _is_program(target: Path) -> bool:
    return target.suffix in (".py", ".js") or workflow_function.names_function(target)


def _config_arm(path: Path | None) -> Arm:
    return Arm.of(path.stem if path else "default", runnable_config(path))


def _arm(target: Path, home: Config) -> Arm:
    if not _is_program(target):
        return _config_arm(target)
    if workflow_function.names_function(target):
        function = workflow_function.load(target)
        try:
            workflow_function.arguments_for(function, "")
        except ConfigError:
            raise ConfigError(f"{target} must take the task, as in `async def f(ctx, task)`.") from None
        return Arm.of(str(target).rpartition(":")[2], home, function=function)
    script = read_script(target)
    if found := asyncio.run(check(script)):  # or it would fail every trial, while the other arms are paid for
        raise ConfigError("\n".join(map(script.explain, found)))
    return Arm.of(target.stem, home, script)


def under_one_budget(
    configs: Sequence[Config], flags: Flags, env: Mapping[str, str]
) -> tuple[list[Config], float | None]:
    """It is --budget, or the lowest that a config sets, or the default. Each is checked as by `run`."""
    if flags.budget is None and (written := _budgets(configs)):
        flags = evolve(flags, budget=str(min(written)))
    ready = [ready_to_start(config, flags) for config in configs]
    if (budget := min(_budgets(ready), default=None)) is None or flags.dry_run:
        return ready, budget
    priced = (bool((model := own_model(config, env)) and model.rates) for config in ready)
    return [
        overrides.with_budget(c, budget) if has else c for c, has in zip(ready, priced, strict=True)
    ], budget


def _budgets(configs: Sequence[Config]) -> list[float]:
    return [usd for usd in map(overrides.budget_of, configs) if usd is not None]
