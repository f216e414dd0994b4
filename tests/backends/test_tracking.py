"""bus="tracking": what another client deletes on the server leaves the local tiers."""

import pytest

from cachelayer_conformance.races import eventually


@pytest.fixture
def tracked(connect, server, monkeypatch):
    monkeypatch.setattr("cachelayer.shared.listener._LONGEST_BEAT", 3600)
    return connect(server.url, bus="tracking", max_staleness=3600)


@pytest.mark.parametrize("deleted", ["v:*:c:page:*", "t:t:tag"])
def test_only_what_was_deleted_goes(tracked, server, namespace, deleted):
    page = tracked.cached(60, name="page", tags=["tag"])(lambda: 1)
    tracked.set("by:stander", 1, 60), page()
    assert server.client.delete(*server.client.keys(f"{namespace}:#1:{deleted}")) == 1
    eventually(lambda: page.stats().local_entries == 0)
    assert tracked.stats().local_entries == 1


def test_a_deleted_key_and_a_flush(tracked, server, namespace):
    tracked.set_many({"a:b": 1, "c": 2}, 60)
    server.client.delete(f"{namespace}:#1:v::k:a:b")
    eventually(lambda: tracked.get("a:b") is None)
    server.client.flushall()
    eventually(lambda: tracked.get("c") is None)


def test_what_is_deleted_while_the_feed_is_cut_goes_too(connect, server, namespace):
    cache = connect(server.url, bus="tracking")
    cache.set("key", 1, 60)
    with server.client.pipeline() as both:
        both.client_kill_filter(_type="pubsub").delete(f"{namespace}:#1:v::k:key").execute()
    eventually(lambda: cache.get("key") is None)
