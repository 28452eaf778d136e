"""The eight combinators, each written once. Python and models' tools drive the same generators."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from conjure.effects.programs.scope import Answer, Crew, Scope, Steps
from conjure.effects.verdicts import notes_of, verdict
from conjure.kernel.errors import AgentFailed, ConjureError, Paused, RefusedError
from conjure.kernel.records import replace
from conjure.kernel.spec import AgentSpec
from conjure.kernel.values import clip

SpecFactory = Callable[[Any], AgentSpec]
OnError = Literal["raise", "collect"]
ASKS_AGAIN = 2
LONGEST_BACKOFF_S = 30.0
YES_OR_NO = "Answer with one word: yes or no."
REVIEW = 'Answer with JSON alone: {"ok": true or false, "notes": "what to change"}'


@contextmanager
def _reporting(partial: Callable[[], Any]) -> Iterator[None]:
    """Whatever goes wrong, the error carries what was done by then."""
    try:
        yield
    except ConjureError as error:
        error.partial = partial()
        raise


def _at_least(name: str, value: int, least: int) -> None:
    if value < least:
        raise RefusedError(f"{name} must be at least {least}, not {value}.", code="bad_args")


def _result(answer: Answer, on_error: OnError) -> Any:
    return answer.error if answer.error and on_error == "collect" else answer.unwrap()


def _per_item(
    scope: Scope, spec_factory: SpecFactory, items: Sequence[Any], most: int | None, keep: bool = False
) -> Crew:
    return Crew(scope, range(len(items)), lambda i: (spec_factory(items[i]), items[i]), most, keep=keep)


def _unclear(worker: str, reply: Any) -> AgentFailed:
    return AgentFailed(
        f"{worker} gave no clear verdict, even when asked again: {clip(repr(reply), 200)}", code="unclear"
    )


def mapping(
    scope: Scope,
    spec_factory: SpecFactory,
    items: Sequence[Any],
    max_concurrency: int | None = None,
    on_error: OnError = "raise",
) -> Steps[list[Any]]:
    done: dict[int, Any] = {}
    crew = _per_item(scope, spec_factory, items, max_concurrency)
    with _reporting(lambda: dict(sorted(done.items()))):
        while crew.busy:
            index, answer = yield from crew.next()
            done[index] = _result(answer, on_error)
    return [done[index] for index in range(len(items))]


def fold(scope: Scope, spec_factory: SpecFactory, items: Sequence[Any], init: Any) -> Steps[Any]:
    acc = init
    with _reporting(lambda: acc):
        for item in items:
            acc = yield from scope.call(spec_factory(item), acc=acc, item=item)
    return acc


def filtering(
    scope: Scope,
    spec_factory: SpecFactory,
    items: Sequence[Any],
    max_concurrency: int | None = None,
    on_error: OnError = "raise",
) -> Steps[list[Any]]:
    """With `collect`, an item's error stands in its place."""
    kept: dict[int, Any] = {}
    doubts: dict[int, int] = {}
    crew = _per_item(scope, spec_factory, items, max_concurrency, keep=True)
    with _reporting(lambda: dict(sorted(kept.items()))):
        while crew.busy:
            index, answer = yield from crew.next()
            if not answer.error and (keep := verdict(answer.body)) is None:
                doubts[index] = doubts.get(index, 0) + 1
                if doubts[index] <= ASKS_AGAIN:
                    yield from scope.ask(answer.worker, item=items[index], problem=YES_OR_NO)
                    crew.running[answer.worker] = index
                    continue
                answer = Answer(answer.worker, error=_unclear(answer.worker, answer.body))
            yield from scope.end(answer.worker)
            if answer.error:
                kept[index] = _result(answer, on_error)
            elif keep:
                kept[index] = items[index]
    return [kept[index] for index in sorted(kept)]


def racing(
    scope: Scope, specs: Sequence[AgentSpec], body: Any, validate: Callable[[Any], bool] | None = None
) -> Steps[tuple[int, Any]]:
    _at_least("The number of specs", len(specs), 1)
    lost: dict[int, Any] = {}
    crew = Crew(scope, range(len(specs)), lambda i: (specs[i], body))
    with _reporting(lambda: dict(sorted(lost.items()))):
        while crew.busy:
            index, answer = yield from crew.next()
            if not answer.error and (validate is None or validate(answer.body)):
                return index, answer.body
            lost[index] = answer.error or answer.body
        errors = [error for error in lost.values() if isinstance(error, ConjureError)]
        if paused := next((error for error in errors if isinstance(error, Paused)), None):
            raise paused
        raise AgentFailed(
            f"None of the {len(specs)} racers gave a valid reply. {errors[0] if errors else ''}".strip()
        )


def ensembling(
    scope: Scope, specs: Sequence[AgentSpec], body: Any, aggregator_spec: AgentSpec, quorum: int | None = None
) -> Steps[Any]:
    needed = len(specs) if quorum is None else quorum
    _at_least("The number of specs", len(specs), 1)
    _at_least("quorum", needed, 1)
    if needed > len(specs):
        raise RefusedError(f"quorum ({needed}) is more than there are specs ({len(specs)}).", code="bad_args")
    replies: dict[int, Any] = {}
    crew = Crew(scope, range(len(specs)), lambda i: (specs[i], body))
    with _reporting(lambda: dict(sorted(replies.items()))):
        while len(replies) < needed:
            index, answer = yield from crew.next()
            if not answer.error:
                replies[index] = answer.body
            elif len(replies) + len(crew.running) + len(crew.queue) < needed:
                raise answer.error
        for straggler in crew.running:
            yield from scope.end(straggler)
        return (yield from scope.call(aggregator_spec, item=[replies[i] for i in sorted(replies)], task=body))


class _Partner:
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
            raise _unclear(self.address or "", reply)
        return decision, reply


def critic(
    scope: Scope, generator_spec: AgentSpec, critic_spec: AgentSpec, body: Any, max_iters: int = 5
) -> Steps[tuple[Any, bool, int]]:
    _at_least("max_iters", max_iters, 1)
    generator, reviewer = _Partner(scope, generator_spec), _Partner(scope, critic_spec)
    draft = feedback = None
    with _reporting(lambda: draft):
        for round_number in range(1, max_iters + 1):
            draft = yield from generator.say(item=body, feedback=feedback)
            accepted, review = yield from reviewer.judge(REVIEW, item=draft, task=body)
            if accepted:
                return draft, True, round_number
            feedback = notes_of(review)
    return draft, False, max_iters


def supervising(
    scope: Scope,
    spec_factory: SpecFactory,
    items: Sequence[Any],
    max_restarts: int = 3,
    backoff_s: float = 0.1,
    max_concurrency: int | None = None,
) -> Steps[dict[str, Any]]:
    """`results` has None for an item that never succeeded, and `failed` has its index."""
    _at_least("max_restarts", max_restarts, 0)
    report: dict[str, Any] = {"results": [None] * len(items), "restarts": 0, "failed": [], "errors": []}
    crew, tries, rested = _per_item(scope, spec_factory, items, max_concurrency), [0] * len(items), 0
    with _reporting(lambda: report):
        while crew.busy:
            index, answer = yield from crew.next()
            if isinstance(answer.error, Paused):  # a fresh worker would get a fresh budget
                tries[index] = max_restarts
            if not answer.error:
                report["results"][index] = answer.body
            elif tries[index] >= max_restarts:
                report["failed"].append(index)
                report["errors"].append(str(answer.error))
            else:
                tries[index] += 1
                report["restarts"] += 1
                if tries[index] > rested or not crew.running:  # workers that fail together share one rest
                    rested = tries[index]
                    yield from scope.sleep(min(backoff_s * 2 ** min(rested - 1, 30), LONGEST_BACKOFF_S))
                crew.queue.append(index)
    order = sorted(zip(report["failed"], report["errors"], strict=True))
    return report | {"failed": [index for index, _ in order], "errors": [error for _, error in order]}


def fixed_point(
    scope: Scope,
    spec_factory: SpecFactory,
    seed: Any,
    eq: Callable[[Any, Any], bool] | None = None,
    max_iters: int = 10,
    judge_spec: AgentSpec | None = None,
) -> Steps[tuple[Any, bool]]:
    _at_least("max_iters", max_iters, 1)
    value, judge = seed, judge_spec and _Partner(scope, judge_spec)
    with _reporting(lambda: value):
        for _ in range(max_iters):
            before, value = value, (yield from scope.call(spec_factory(value), value=value))
            same = eq(before, value) if eq else before == value
            if judge and not same:
                same, _ = yield from judge.judge(
                    f"Do these say the same? {YES_OR_NO}", before=before, after=value
                )
            if same:
                return value, True
    return value, False
