"""What each command does. It returns the exit code."""

import asyncio
import getpass
import os
import pkgutil
import secrets
import signal
import sqlite3
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from cachelayer.admin import doctor
from cachelayer.admin.console import Console, figures, processes, state_lines, table
from cachelayer.admin.overview import Json
from cachelayer.admin.service import Admin
from cachelayer.cache import Cache
from cachelayer.config import read_config, resolve
from cachelayer.errors import BackendUnavailable, CacheError, ConfigError
from cachelayer.serialization.names import without_secrets
from cachelayer.strategies.writing.behind import WriteBehind
from cachelayer.units import to_seconds

_UNUSED = 3
_WORKER_REPORTS_EVERY = 10.0


class Commands:
    def __init__(self, arguments: Namespace) -> None:
        self._given, self.console = arguments, Console(arguments.json)
        self._cleanup = ExitStack()

    def run(self) -> int:
        command: Callable[[], int] = getattr(self, self._given.command.replace("-", "_"))
        with self._cleanup:
            return command()

    @cached_property
    def _admin(self) -> Admin:
        given = self._given
        options = read_config(given.config) if given.config else {}
        options |= {
            name: value for name in ("url", "namespace") if (value := getattr(given, name)) is not None
        }
        url = options.pop("url", None)
        settings = resolve(url, options)
        if not settings.url_chosen:
            raise ConfigError("which cache? Give --url or --config, or set CACHELAYER_URL")
        if settings.address.scheme == "memory":
            raise ConfigError("memory:// lives inside one process: mount the admin page in that one")
        options["enabled"] = True  # Or `inspect` would find nothing.
        cache = Cache(url, **options)
        cache._engine.reporter.is_tool = True
        self._cleanup.callback(_close, cache)
        return Admin(cache)

    def _warn(self, result: Json) -> int:
        for warning in result["warnings"]:
            self.console.note(warning)
        return _UNUSED if result["warnings"] else 0

    def invalidate(self) -> int:
        return self._invalidate(tags=self._given.tag, keys=self._given.key, functions=self._given.function)

    def clear(self) -> int:
        if not self._given.yes:
            about = self._admin.about()
            raise ConfigError(
                f"this would clear all of {about['namespace']!r} on {about['server']}: add --yes"
            )
        return self._invalidate(everything=True)

    def _invalidate(self, **targets: Any) -> int:
        operator = "the command line"
        with suppress(OSError, KeyError):  # A container's user may have no name.
            operator = getpass.getuser()
        with self.console.progress("waiting for every process to confirm"):
            result = self._admin.invalidate(operator, **targets)
        self.console.show(
            result, [f"Invalidated in {result['namespace']!r}; {processes(result['confirmed'])} confirmed."]
        )
        return self._warn(result)

    def _state(self) -> Json:
        with self.console.progress("waiting for every process to report"):
            return self._admin.state()

    def stats(self) -> int:
        if self._given.watch is None:
            self.console.show(state := self._state(), state_lines(state))
            return self._warn(state)
        pause, _ = to_seconds(self._given.watch, "--watch"), self._admin
        while True:
            try:
                state = self._state()
                if sys.stdout.isatty() and not self.console.as_json:
                    print("\x1b[H\x1b[J", end="")
                self.console.show(state, state_lines(state))
                self._warn(state)
            except BackendUnavailable as error:
                self.console.fail(str(error))
            time.sleep(pause)

    def inspect(self) -> int:
        if not (entries := self._admin.inspect(self._given.key)):
            hints = self._admin.warnings([]) or [
                "a function's is found only while a process has that function"
            ]
            raise CacheError(f"there is no such entry: {hints[0]}")
        lines = []
        for entry in entries:
            ttl, age = entry["ttl_seconds"], entry["age_seconds"]
            lines += [
                entry["name"],
                "  age   " + ("unknown, as the entry is corrupt" if age is None else f"{age:,} s"),
                f"  ttl   {ttl:,.1f} s" + " (stale)" * (ttl < 0),
                f"  size  {entry['bytes']:,} bytes",
                f"  tags  {', '.join(entry['tags']) or '(none)'}",
            ]
        self.console.show({"entries": entries}, lines)
        return 0

    def doctor(self) -> int:
        with self.console.progress("checking"):
            findings = list(doctor.examine(self._admin))
        lines = []
        for finding in findings:
            lines += [
                f"{finding.level:8} {finding.check:13} {finding.text}",
                *[" " * 23 + finding.cure] * bool(finding.cure),
            ]
        self.console.show({"findings": list(map(asdict, findings))}, lines)
        return +any(finding.level == "failure" for finding in findings)

    def _journal(self) -> WriteBehind[Any, Any]:
        """A table that never flushes, so it needs none of the app's functions."""
        url, cache = self._given.journal, self._admin.cache
        if url is None and not cache._engine.settings.address.scheme.startswith(("redis", "unix")):
            raise ConfigError("this server keeps no journal: give --journal")
        if url and url.startswith("sqlite:///") and not _has_a_journal(Path(url[10:]).expanduser()):
            raise ConfigError(f"there is no journal at {url}")
        unused: Any = {"load": lambda key: None, "save_many": lambda values: None, "ttl": 1}
        opened = WriteBehind[Any, Any](
            cache, self._given.name, **unused, journal=url, accept_loss=True, background=False
        )
        return self._cleanup.enter_context(opened)

    def _doubts(self, is_empty: bool) -> Json:
        """A journal of a misspelt name is empty too."""
        name = self._given.name
        with suppress(BackendUnavailable):
            if is_empty and all(part["name"] != name for part in self._state()["parts"]):
                return {
                    "warnings": [
                        f"the journal is empty, and no live process has a WriteBehind called {name!r}"
                    ]
                }
        return {"warnings": []}

    def backlog(self) -> int:
        if self._given.name is None:
            state = self._state()
            parts = [part for part in state["parts"] if part["kind"] == "write-behind"]
        else:
            found = self._journal()._table_cache.metrics()
            state = self._doubts(not any(found.levels.values()))
            parts = [{"kind": found.kind, "name": found.name, "figures": found.levels}]
        lines = [f"{part['name']}: {figures(part)}" for part in parts]
        self.console.show(
            {"parts": parts}, lines or ["No live process has a WriteBehind. Name one to read its journal."]
        )
        return self._warn(state)

    def dead_letters(self) -> int:
        given = self._given
        if given.discard and (given.replay or not given.yes):
            raise ConfigError("--discard loses those writes for good: it needs --yes, and excludes --replay")
        journal = self._journal()
        backlog = journal.backlog()
        if given.replay or given.discard:
            with self.console.progress("going through the dead letters"):
                verb, count = (
                    ("replayed", journal.replay()) if given.replay else ("discarded", journal.discard())
                )
            self.console.show({verb: count}, [f"{verb.capitalize()}: {count:,}"])
        else:
            letters = [
                {
                    "key": without_secrets(repr(letter.key)),
                    "write": "delete" if letter.is_delete else "put",
                    "error": letter.error if given.messages else letter.error.partition(":")[0],
                }
                for letter in journal.dead_letters()
            ]
            lines = table(("KEY", "WRITE", "ERROR"), [[*letter.values()] for letter in letters])
            count = backlog.dead_letters
            self.console.show({"count": count, "dead_letters": letters}, [f"Dead letters: {count:,}", *lines])
        return self._warn(self._doubts(not (backlog.writes or backlog.dead_letters)))

    def worker(self) -> int:
        sys.path.insert(0, os.getcwd())
        try:
            found = pkgutil.resolve_name(self._given.table)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"can't import {self._given.table}: {error}") from None
        if not isinstance(found, WriteBehind):
            raise ConfigError(f"{self._given.table} is a {type(found).__name__}, not a WriteBehind")
        asyncio.run(self._work(found))
        return 0

    async def _work(self, table: WriteBehind[Any, Any]) -> None:
        """On a signal, save what has been acknowledged, and stop."""
        stop, running = asyncio.Event(), asyncio.create_task(table.aio.run())
        running.add_done_callback(lambda _: stop.set())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await table._engine.shared.warm_up(table._engine.asyncio)  # So that it answers roll calls.
        shown = None
        while not stop.is_set():
            with suppress(BackendUnavailable):
                backlog = await table.aio.backlog()
                if shown != (shown := (backlog.writes, backlog.dead_letters)):
                    self.console.note("unsaved writes: {:,}; dead letters: {:,}".format(*shown))
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _WORKER_REPORTS_EVERY)
        with self.console.progress("saving the last writes"):
            await table.aio.close()
        await running

    def admin(self) -> int:
        from cachelayer.admin.standalone import make_server

        given, chosen = self._given, os.environ.get("CACHELAYER_ADMIN_TOKEN")
        token = chosen or secrets.token_urlsafe()
        with make_server(self._admin.cache, given.host, given.port, token, given.metrics) as server:
            host = f"[{given.host}]" if ":" in given.host else given.host
            url = f"http://{host}:{server.server_port}/" + ("" if chosen else f"#token={token}")
            signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
            self.console.show({"url": url}, [f"The admin page is at {url}"])
            server.serve_forever()
        return 0

    def demo(self) -> int:
        from cachelayer.admin.demo import run_demo

        run_demo(self._given.url or "memory://")
        return 0


def _has_a_journal(path: Path) -> bool:
    """Opening one would make it, also in a database that is something else."""
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as db,
    ):
        return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name LIKE 'cachelayer%'").fetchone())
    return False


def _close(cache: Cache) -> None:
    with suppress(BackendUnavailable):  # The command has said so already.
        cache.close()
