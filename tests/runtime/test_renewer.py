"""The one way in which leases are renewed."""

import threading

from cachelayer.runtime import renewer, threads
from cachelayer.runtime.renewer import Renewal
from cachelayer_conformance.races import PATIENCE, eventually, results, start


def test_a_renewal_that_hangs_delays_no_other():
    hanging, go_on, renewed = threading.Event(), threading.Event(), threading.Event()

    def hang():
        hanging.set()
        go_on.wait(2 * PATIENCE)

    Renewal(hang).start_after(0)
    assert hanging.wait(PATIENCE)
    Renewal(renewed.set).start_after(0)
    assert renewed.wait(PATIENCE)
    go_on.set()


def test_leases_that_end_early_start_no_thread_each(monkeypatch):
    started, start_thread, calls = [], threads.start, []
    monkeypatch.setattr(threads, "start", lambda *args: started.append(args) or start_thread(*args))
    for _ in range(1000):
        renewal = Renewal(lambda: calls.append("renew"), lambda: calls.append("release"))
        renewal.start_after(3600)
        assert not renewal.stop()
    assert len(started) < 100 and not calls


def test_only_so_many_releases_are_retried_whatever_the_threads_are_called(monkeypatch):
    monkeypatch.setattr(renewer, "_retrying", set())
    monkeypatch.setattr(renewer, "_MAX_RETRYING", 2)
    is_back, released = threading.Event(), []

    def release():
        threading.current_thread().name = "renamed by a tracer"
        if is_released := is_back.is_set():
            released.append(1)
        return is_released

    renewals = [Renewal(lambda: None, release, 10 * PATIENCE) for _ in range(5)]
    for number, renewal in enumerate(renewals):
        renewal.release_in_background()
        eventually(lambda: renewal in renewer._retrying if number < 2 else not renewal._thread.is_alive())  # noqa: B023
    is_back.set()
    for renewal in renewals:
        renewal._thread.join(PATIENCE)
    assert len(released) == 2


def test_the_leases_of_slow_loads_are_renewed_together(open_cache, server, monkeypatch):
    cache, batches, go_on = open_cache(server.url), [], threading.Event()
    store = cache._engine.shared.leases._store
    monkeypatch.setattr(store, "renew", lambda due, renew=store.renew: batches.append(len(due)) or renew(due))
    loads = [start(cache.get_or_load, key, lambda: go_on.wait(PATIENCE), 60) for key in range(5)]
    eventually(lambda: 5 in batches)
    go_on.set()
    assert results(loads) == [True] * 5
    eventually(lambda: cache._engine.shared.leases._renewal.has_ended)
