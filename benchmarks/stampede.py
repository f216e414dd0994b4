"""One cold key, asked for by 4 processes of 50 threads each."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.shared import dogpile_region
from benchmarks.timing import heading, row
from cachelayer import Cache

PROCESSES, THREADS, LOAD_SECONDS, ROUNDS = 4, 50, 0.5, 5


def serve(library, port, barrier, reports):
    loaded = []

    def page(number):
        time.sleep(LOAD_SECONDS if number else 0)
        loaded.append(time.monotonic())
        return "value"

    if library == "cachelayer":
        page = Cache(f"redis://127.0.0.1:{port}").cached(600)(page)
    else:
        page = dogpile_region(port).cache_on_arguments()(page)
    page(0)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(time.sleep, [0.1] * THREADS))
        for number in range(1, ROUNDS + 1):
            loaded.clear()
            barrier.wait()
            answered = max(pool.map(lambda number: page(number) and time.monotonic(), [number] * THREADS))
            reports.put((list(loaded), answered))


def measure(library, server):
    context = multiprocessing.get_context("spawn")
    barrier, reports = context.Barrier(PROCESSES + 1), context.Queue()
    workers = [
        context.Process(target=serve, args=(library, server.port, barrier, reports)) for _ in range(PROCESSES)
    ]
    for worker in workers:
        worker.start()
    rounds, gathered = [], []

    def one_round():
        barrier.wait()
        gathered[:] = [reports.get() for _ in workers]

    for _ in range(ROUNDS):
        while barrier.n_waiting < PROCESSES:
            time.sleep(0.01)
        sent, _ = server.commands_during(one_round)
        loads = [end for ends, _ in gathered for end in ends]
        rounds.append(
            (len(loads), len(sent), 1000 * (max(answered for _, answered in gathered) - min(loads)))
        )
    for worker in workers:
        worker.join()
    return rounds


def main(server):
    heading("Cold key, 4 processes of 50 threads", "Loads", "Client commands", "Last caller late by, ms")
    for library in ("cachelayer", "dogpile.cache"):
        columns = zip(*measure(library, server), strict=True)
        row(library, *(f"{median(figures):,.0f} (worst {max(figures):,.0f})" for figures in columns))
