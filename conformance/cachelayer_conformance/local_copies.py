"""Promise 3: local copies follow invalidations, and expire with the shared entry."""

import time

from cachelayer_conformance.races import eventually


def test_the_very_first_fill_is_a_local_copy(cache):
    page = cache.cached(60)(lambda: "value")
    page(), page()
    assert (cache.stats().loads, cache.stats().local_hits) == (1, 1)


def test_other_processes_follow(cache, other):
    cache.set("key", "old", 60)
    assert other.get("key") == "old"
    cache.set("key", "new", 60)
    eventually(lambda: other.get("key") == "new")


def test_with_wait_no_process_serves_the_old_value(connect, url):
    cache, other = (connect(url, max_staleness=0.2) for _ in range(2))
    for version in range(5):
        assert other.get_or_load("key", lambda version=version: version, 60, tags=["tag"]) == version
        assert other.stats().local_entries == 1
        cache.invalidate_tags("tag", wait=True)


def test_a_set_can_be_waited_for(connect, url):
    cache, other = (connect(url, max_staleness=0.1) for _ in range(2))
    for version in range(2):
        cache.set("key", version, 60, wait=True)
        assert other.get("key") == version


def test_a_local_copy_expires_with_the_shared_entry(connect, url, clock):
    """A server has its own clock, so there the entry's age is whatever really passed."""
    writer, reader = connect(url, clock=clock, jitter=0), connect(url, clock=clock, max_staleness=3600)
    define = [each.cached(60, name="page")(lambda: "value") for each in (writer, reader)]
    define[0]()
    # Once this marker has expired on the server, the page is at least as old.
    observer = connect(url, clock=clock, jitter=0, local_entries=0)
    observer.set("marker", 1, "50ms")
    clock.now += 0.05
    eventually(lambda: observer.get("marker") is None)
    define[1]()
    assert 50 < define[1].explain().local_ttl < 59.96
    clock.now += 59.96
    define[1]()
    assert reader.stats().local_hits == 0


def test_a_half_second_ttl_expires_on_time(cache, other):
    began = time.monotonic()
    cache.set("key", 1, "500ms")
    stored = time.monotonic()
    while True:
        asked = time.monotonic()
        values = cache.get("key"), other.get("key")
        if values == (None, None):
            break
        assert asked < stored + 0.502
        time.sleep(0.002)
    assert time.monotonic() >= began + 0.45  # Jitter takes a tenth at most.
