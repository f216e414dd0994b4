"""The tests' run of write-behind under kill -9, fifty times as long."""

import tempfile
import time
from pathlib import Path

from benchmarks.timing import heading, row
from tests.support.kills import write_under_kills

WRITES, KILLS = 100_000, 45


def main(_):
    heading(
        f"{WRITES:,} writes from 4 processes", "Processes killed", "Redis killed", "Lost or stale", "Seconds"
    )
    for journal in ("Redis Stream", "SQLite file"):
        with tempfile.TemporaryDirectory() as directory:
            began = time.monotonic()
            wrong, redis_kills = write_under_kills(Path(directory), WRITES, KILLS, journal == "SQLite file")
        row(journal, KILLS - redis_kills, redis_kills, len(wrong), f"{time.monotonic() - began:.0f}")
