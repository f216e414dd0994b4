"""On several nodes an invalidation takes rounds, and fills may slip in between their steps."""

import pytest

from cachelayer_conformance.races import PATIENCE, Origin, start


@pytest.mark.parametrize("url", ["cluster", "memcached"], indirect=True)
def test_an_outer_load_that_builds_on_a_fill_that_slipped_in(open_cache, url, origin, monkeypatch):
    writer, reader, outer = open_cache(url, local_entries=0), open_cache(url, local_entries=0), Origin()
    row = reader.cached(60, name="row", tags=["tag"])(lambda: origin.read())
    page = reader.cached(60, name="page")(lambda: (row(), outer.read())[0])
    writer.get("warm up")
    loading, rendering, calls = origin.pause(), outer.pause(), [start(row)]
    loading.wait()
    tokens = writer._engine.shared.blocking_store._tokens
    delete_tokens, deletes = tokens.delete, []

    async def with_fills_between(names, *more):
        deletes.append(names)
        if len(deletes) == 2:  # After the first entry in the log, the page begins and reads the old row.
            calls.append(start(page))
            rendering.wait()
        found_any = await delete_tokens(names, *more)
        if len(deletes) <= 2:  # Each is stored before the round's entry in the log.
            (loading, rendering)[len(deletes) - 1].open()
            assert calls[-1].result(PATIENCE) == "old"
        return found_any

    monkeypatch.setattr(tokens, "delete", with_fills_between)
    origin.value = "new"
    assert writer.invalidate_tags("tag")
    assert (page(), len(deletes)) == ("new", 4)
