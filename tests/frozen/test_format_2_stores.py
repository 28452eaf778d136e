"""Format 2 outside a session's folder: an export, a benchmark and a service's database. Never regenerated."""

import asyncio
import gzip
import shutil
from pathlib import Path

import pytest

from conjure import durable
from conjure.aio import Sessions
from tests.cli.shell import conjure, report
from tests.config.place import place  # noqa: F401

FROZEN = Path(__file__).with_name("format-2")
OFFLINE = {"llms": {"default": {"provider": "offline"}}, "root": {"role_prompt": "Help."}}


@durable(name="shop:follow_up")
async def follow_up(ctx, order):
    return order, await ctx.ask_user("Did it arrive?")


def test_an_export_opens_with_the_history_of_its_files():
    assert report("replay", FROZEN / "job.tar.gz")["result"] == "Explained tides, comets, geysers, auroras."
    assert "+++ b/auroras.md" in conjure("changes", FROZEN / "job.tar.gz").stdout
    conjure("audit", FROZEN / "job.tar.gz")


def test_a_benchmark_is_scored_again():
    shutil.unpack_archive(FROZEN / "benchmark.tar.gz", ".conjure/store/benchmarks")
    Path("tasks.yaml").write_text("- {task: Double 1, equals: It is 2}\n- {task: Double 2, expect: 4}\n")
    arms = report("benchmark", "tasks.yaml", "--score", "doubles")["arms"]
    assert {name: arm["passed"] for name, arm in arms.items()} == {"quick": 1, "careful": 2}


@pytest.mark.real
def test_a_service_goes_on_from_its_tables_with_a_function_and_files(database):
    import psycopg

    with psycopg.connect(database) as connection:
        connection.execute(gzip.decompress((FROZEN / "service.sql.gz").read_bytes()))

    async def go_on():
        async with Sessions(OFFLINE, store=database) as sessions, sessions.open("c7", create=False) as rt:
            async with rt.files() as folder:
                assert (folder / "order.txt").read_text() == "a lamp"
            await rt.answer(rt.questions()[0], "yes")
            return await rt.run(follow_up, 7)

    assert asyncio.run(go_on()) == (7, "yes")
    conjure("audit", "c7", "--store", database)
