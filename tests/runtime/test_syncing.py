import asyncio
import threading

import pytest

from conjure.interpreters.session.syncing import Syncer


def test_those_who_ask_together_share_a_sync_and_a_latecomer_gets_the_next():
    began, disk, trips = threading.Event(), threading.Semaphore(0), []

    def sync():
        began.set()
        assert disk.acquire(timeout=60)
        trips.append(1)

    async def scenario():
        first, second, impatient = syncer.shared(), syncer.shared(), syncer.shared()
        await asyncio.to_thread(began.wait, 60)
        impatient.cancel()
        late = syncer.shared()
        disk.release()
        await asyncio.gather(first, second)
        assert len(trips) == 1 and not late.done()
        disk.release()
        await late
        assert len(trips) == 2

    syncer = Syncer(lambda: None, sync)
    asyncio.run(scenario())
    syncer.close()


def test_a_failed_sync_fails_all_who_waited_for_it():
    def sync():
        raise OSError("no disk")

    async def scenario():
        for synced in (syncer.shared(), syncer.shared()):
            with pytest.raises(OSError, match="no disk"):
                await synced

    syncer = Syncer(lambda: None, sync)
    asyncio.run(scenario())
    syncer.close()
