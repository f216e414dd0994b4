"""An application in a process of its own. Its database, its load counter and its gate are files."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

from cachelayer import Cache
from cachelayer_conformance.races import PATIENCE, eventually, joiners, waits_for_lease
from tests.support.processes import processes, set_leases


class Site:
    def __init__(self, directory):
        self._row, self._loads, self._gate = (directory / name for name in ("row", "loads", "gate"))
        self._loads.touch()
        self.write("old")

    def write(self, value):
        draft = self._row.with_suffix(".new")
        draft.write_text(value)
        draft.replace(self._row)

    def close_gate(self):
        self._gate.touch()

    def open_gate(self):
        self._gate.unlink()

    def loaders(self):
        """The process id of each load so far."""
        return [int(line) for line in self._loads.read_text().split()]

    def read(self):
        value = self._row.read_text()
        with self._loads.open("a") as loads:
            loads.write(f"{os.getpid()}\n")
        eventually(lambda: not self._gate.exists())
        return value


def _serve(pipe, url, site, is_async, lease, options):
    set_leases(lease)
    cache = Cache(url, **options)
    decorate = cache.cached(60, tags=["page:{number}"], name="page")

    def page(number):
        return site.read()

    async def async_page(number):
        return await asyncio.to_thread(site.read)

    async def gather(number, callers):
        return await asyncio.gather(*[async_page(number) for _ in range(callers)])

    page, async_page = decorate(page), decorate(async_page)
    with cache, asyncio.Runner() as runner, ThreadPoolExecutor(1) as main, ThreadPoolExecutor(50) as pool:

        def burst(number, callers):
            if is_async:
                return runner.run(gather(number, callers))
            return list(pool.map(page, [number] * callers))

        runner.get_loop()
        while (request := pipe.recv()) is not None:
            match request:
                case ("begin", number, callers):
                    running = main.submit(burst, number, callers)
                    pipe.send(None)
                case ("end",):
                    pipe.send(running.result(PATIENCE))
                case ("waits",):
                    pipe.send(waits_for_lease(cache))
                case ("joiners",):
                    pipe.send(joiners(cache))
                case ("stats",):
                    pipe.send(cache.stats())


class Worker:
    def __init__(self, url, site, is_async, lease=None, **options):
        self._pipe, theirs = processes.Pipe()
        self.process = processes.Process(
            target=_serve, args=(theirs, url, site, is_async, lease, options), daemon=True
        )
        self.process.start()
        theirs.close()

    def ask(self, *request):
        self._pipe.send(request)
        assert self._pipe.poll(2 * PATIENCE)
        return self._pipe.recv()

    def page(self, number=1):
        self.ask("begin", number, 1)
        return self.ask("end")[0]

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()
        return time.monotonic()
