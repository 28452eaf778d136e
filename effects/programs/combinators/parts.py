"""What the combinators share, and how one becomes a tool."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any, Literal

from attrs import evolve

from conjure.effects.declarations import TIMEOUT, Args, BuiltIn, Group, Schema, count
from conjure.effects.programs.combinators import tables
from conjure.effects.programs.scope import Answer, Crew, Scope, Steps
from conjure.effects.specs import for_item, spec_field, spec_from_json
from conjure.effects.verdicts import verdict
from conjure.kernel import commands as cmd
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import State
from conjure.support.errors import AgentFailed, ConjureError, RefusedError
from conjure.support.records import replace
from conjure.support.values import clip

SpecFactory = Callable[[Any], AgentSpec]
OnError = Literal["raise", "collect"]
ASKS_AGAIN = 2
YES_OR_NO = "Answer with one word: yes or no."

AT_ONCE = count("Most at once")
ROUNDS = count("Most rounds")
ITEMS: Schema = {"type": "array", "items": {}, "description": "One for each helper"}
PER_ITEM = spec_field("Each helper", "Its instructions; {item} stands for its item")


def as_tool(
    generator: Callable[..., Steps[Any]],
    name: str,
    description: str,
    required: str,
    /,
    *,
    results: Sequence[str] = (),
    to_rows: tables.ToRows | None = None,
    **properties: Schema,
) -> BuiltIn:
    """The tool's arguments become the generator's. `results` names the parts of a tuple that it returns.

    With `to_rows`, which makes a table of its result, it also takes `items_from` and `save_to`.
    """

    def plan(d: State, by: str, args: Args) -> cmd.Command:
        if to_rows:
            tables.check(d, by, args)
        own = {key: given for key, given in args.items() if key != "timeout_s"}
        return cmd.StartProgram(by, name, own, timeout_s=args.get("timeout_s"))

    def program(scope: Scope, args: Args) -> Steps[Any]:
        given: Args = {key: spec_from_json(one) if key.endswith("spec") else one for key, one in args.items()}
        if "spec" in given:
            given["spec_factory"] = partial(for_item, given.pop("spec"))
        if "specs" in given:
            given["specs"] = [for_item(spec_from_json(spec), args["body"]) for spec in args["specs"]]
        source, target = given.pop("items_from", None), given.pop("save_to", None)
        delimiter = ","
        if source is not None:
            given["items"], delimiter = yield from tables.load(scope, source)
        if target is not None and "on_error" in signature(generator).parameters:
            given["on_error"] = "collect"  # each failure gets its row
        result = yield from generator(scope, **given)
        if to_rows and target is not None:
            rows = to_rows(given["items"], result)
            return (yield from tables.save(scope, target, given["items"], rows, delimiter))
        result = result if source is None else tables.named(result, given["items"])
        shown = dict(zip(results, result, strict=True)) if results else result
        if scope.not_merged:
            return (shown if results else {"reply": shown}) | {"not_merged": scope.not_merged}
        return shown

    group = Group("combinator", ("default",))
    fields = properties | (tables.FIELDS if to_rows else {})
    declared = group.tool(name, description, required, properties=fields, timeout_s=TIMEOUT)
    return evolve(declared, plan=plan, program=program)


@contextmanager
def reporting(done: Callable[[], Any]) -> Iterator[None]:
    """Whatever goes wrong, the error carries what was done by then."""
    try:
        yield
    except ConjureError as error:
        error.partial = done()
        raise


def at_least(name: str, value: int, least: int) -> None:
    if value < least:
        raise RefusedError(f"{name} must be at least {least}, not {value}.", code="bad_args")


def result_of(answer: Answer, on_error: OnError) -> Any:
    return answer.error if answer.error and on_error == "collect" else answer.unwrap()


def per_item(
    scope: Scope, spec_factory: SpecFactory, items: Sequence[Any], most: int | None, keep: bool = False
) -> Crew:
    return Crew(scope, range(len(items)), lambda i: (spec_factory(items[i]), items[i]), most, keep=keep)


def as_attempt(spec: AgentSpec) -> AgentSpec:
    """One of several on the same task, which must not write over each other."""
    is_open = isinstance(spec, AgentSpec) and spec.workspace is None
    return replace(spec, workspace="isolated_if_writing") if is_open else spec


def unclear(worker: str, reply: Any) -> AgentFailed:
    return AgentFailed(
        f"{worker} gave no clear verdict, even when asked again: {clip(repr(reply), 200)}", code="unclear"
    )


class Partner:
    """A worker that keeps its conversation from round to round."""

    def __init__(self, scope: Scope, spec: AgentSpec) -> None:
        self.scope, self.spec = scope, replace(spec, oneshot=False)
        self.address: str | None = None

    def say(self, **fields: Any) -> Steps[Any]:
        if self.address is None:
            self.address = yield from self.scope.spawn(self.spec, **fields)
        else:
            yield from self.scope.ask(self.address, **fields)
        return (yield from self.scope.answer_from(self.address))

    def judge(self, form: str, **fields: Any) -> Steps[tuple[bool, Any]]:
        reply = yield from self.say(**fields, form=form)
        for _ in range(ASKS_AGAIN):
            if verdict(reply) is None:
                reply = yield from self.say(**fields, problem=f"That was no clear verdict. {form}")
        if (decision := verdict(reply)) is None:
            raise unclear(self.address or "", reply)
        return decision, reply
