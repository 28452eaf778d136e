"""Programs that are killed anywhere and edited give what plain Python gives, and repeat no finished call."""

import asyncio
import random
import shutil
from collections import Counter

import pytest

from conjure import AgentFailed, AgentSpec, durable
from conjure.kernel import events as ev
from tests.durable import rig

SEEDS = 12  # of each case


def statement(rng, name):
    """One line. `name` is its own, and it reads what earlier lines may have left."""
    seen = f"v.get({rng.randrange(8)}, '-')[:12]"
    word = rng.choice(["a", "b", name])
    return rng.choice(
        [
            f"v[{name}] = await ctx.agent('{word}')",
            f"v[{name}] = await ctx.agent('{word} ' + {seen})",
            f"v[{name}] = await ctx.step(effect, '{word}', {seen}, idempotent=True)",
            f"v[{name}] = await ctx.step(lambda x={seen}: effect('{word}', x), idempotent=True)",
            f"v[{name}] = '|'.join(await asyncio.gather(ctx.agent('{word}'), chain(ctx, {seen})))",
            f"v[{name}] = '|'.join([await ctx.agent(f'{word} {{n}}') for n in range(len({seen}) % 3)])",
            f"v[{name}] = await ctx.agent('{word}') if 'A' in {seen} else 'skipped'",
            f"v[{name}] = await attempt(ctx, 'broken {word}')",
            f"v[{name}] = '|'.join(await ctx.map(lambda _: AgentSpec('w'), ['{word}', {seen}, 'b']))",
            f"v[{name}] = await ctx.fold(lambda _: AgentSpec('w'), ['{word}', 'b'], {seen})",
        ]
    )


def edited(rng, lines, names):
    lines = list(lines)
    for _ in range(rng.randrange(3)):
        change = rng.choice(["insert", "remove", "reorder"]) if lines else "insert"
        line = (
            statement(rng, str(next(names))) if change == "insert" else lines.pop(rng.randrange(len(lines)))
        )
        if change != "remove":
            lines.insert(rng.randint(0, len(lines)), line)
    return lines


def reply(body):
    if isinstance(body, dict):
        body = f"{body.get('acc', '')}<{body['item']}>"
    if body.startswith("broken"):
        raise AgentFailed("It is broken.")
    return body.upper()


def without_collector(body):
    return str(body | {"reply_to": None} if isinstance(body, dict) else body)


class Plain:
    """What each call means, with no conjure in it. It counts the calls that a fresh run makes."""

    def __init__(self):
        self.calls = Counter()

    async def agent(self, body):
        answer = reply(body)
        self.calls[without_collector(body)] += 1
        return answer

    async def step(self, function, *args, idempotent):
        self.calls[result := function(*args)] += 1
        return result

    async def map(self, spec, items):
        return [await self.agent({"item": item}) for item in items]

    async def fold(self, spec, items, acc):
        for item in items:
            acc = await self.agent({"acc": acc, "item": item})
        return acc


def compiled(lines, effect):
    async def chain(ctx, text):
        return await ctx.step(effect, "chain", await ctx.agent(f"first {text}"), idempotent=True)

    async def attempt(ctx, text):
        try:
            return await ctx.agent(text)
        except AgentFailed:
            return await ctx.agent(f"instead of {text}")

    scope = {"asyncio": asyncio, "AgentSpec": AgentSpec, "effect": effect, "chain": chain, "attempt": attempt}
    exec("\n    ".join(["async def program(ctx):", "v = {}", *lines, "return v"]), scope)
    return durable(scope["program"])


def finished_calls():
    """By the log's own mail and step results, and not by the keys that are under test."""
    asked, done = {}, Counter()
    for event in rig.events():
        if isinstance(event, ev.Sent) and event.kind == "request":
            asked[event.id] = event.body
        elif isinstance(event, ev.Sent) and event.kind == "reply" and event.in_reply_to:
            done[without_collector(asked[event.in_reply_to])] += 1
        elif isinstance(event, ev.StepFinished) and event.outcome["ok"]:
            done[event.outcome["value"]] += 1
    return done


def check(seed):
    rng, names = random.Random(seed), iter(range(100))
    made = Counter()

    def effect(word, seen):
        return f"did {word} {seen}"

    async def behavior(engine, prompt, mail):
        await asyncio.sleep(rng.random() / 500)  # so that replies come in any order
        return reply(mail[0].body)

    shutil.rmtree(rig.STORE, ignore_errors=True)
    lines = [statement(rng, str(next(names))) for _ in range(rng.randint(2, 5))]
    most, start = Counter(), 1
    for _ in range(4):
        expected = asyncio.run(compiled(lines, effect)(plain := Plain()))
        assert rig.run(compiled(lines, effect), behavior=behavior) == expected, (seed, lines)
        most |= plain.calls
        made = finished_calls()
        repeats = {
            call: count for call, count in made.items() if count > most[call] and not call.startswith("did")
        }
        assert not repeats, (seed, lines)
        # The same effect may be written as a call or as a lambda, which are two steps.
        steps = Counter(e.step for e in rig.events() if isinstance(e, ev.StepFinished) and e.outcome["ok"])
        assert set(steps.values()) <= {1} and not plain.calls - made, (seed, lines)
        if rng.random() < 0.8:
            rig.kill_after(start := rng.randrange(start, len(rig.events())))
        lines = edited(rng, lines, names)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 4 * SEEDS, SEEDS))
def test_a_killed_and_edited_program_gives_a_fresh_runs_result_and_repeats_nothing(first):
    for seed in range(first, first + SEEDS):
        check(seed)


def test_it_notices_matching_by_position(monkeypatch):
    monkeypatch.setattr("conjure.effects.programs.keys.digest", lambda content: "any")
    with pytest.raises(AssertionError):
        for seed in range(SEEDS):
            check(seed)
