"""Django's `on_commit` among the app's own hooks, at a real commit and in `captureOnCommitCallbacks`."""

import functools
from contextlib import contextmanager

import pytest
from django import test
from django.db import transaction

from cachelayer import BackendUnavailable
from cachelayer.web.django import on_commit
from tests.support.servers import free_port

capture = test.TestCase.captureOnCommitCallbacks
KEYS = ["a", "b", "c"]


@pytest.fixture
def cache(cache):
    cache.set_many(dict.fromkeys(KEYS, 1), 60)
    return cache


def delete(cache, key, **options):
    with on_commit(cache, **options):
        cache.delete(key)


def left(cache):
    return "".join(cache.get_many(KEYS))


@contextmanager
def never_committed():
    """As in a TestCase whose set-up has left a hook."""
    with transaction.atomic():
        transaction.on_commit(lambda: pytest.fail("a hook from before the capture ran"))
        yield
        transaction.set_rollback(True)


@contextmanager
def executed():
    with never_committed(), capture(execute=True):
        yield


@contextmanager
def called_by_the_test():
    with never_committed():
        with capture() as callbacks:
            yield
        for callback in callbacks:
            callback()


@pytest.fixture(params=[transaction.atomic, executed, called_by_the_test])
def committing(request):
    return request.param


def test_hooks_run_once_in_order_and_see_every_invalidation(cache, committing):
    seen = []
    with committing():
        for key in "ab":
            transaction.on_commit(lambda key=key: seen.append((key, left(cache))))
            delete(cache, key)
        transaction.on_commit(lambda: seen.append(("last", left(cache))))
        assert left(cache) == "abc"
    assert seen == [("a", "c"), ("b", "c"), ("last", "c")]


def test_what_a_hook_stores_is_not_invalidated_again(cache, committing):
    with committing():
        transaction.on_commit(lambda: cache.set("a", 2, 60))
        delete(cache, "a")
    assert cache.get("a") == 2


def test_a_hook_that_raises_cancels_no_invalidation(cache, committing):
    with pytest.raises(ZeroDivisionError), committing():
        transaction.on_commit(lambda: 1 / 0)
        delete(cache, "a")
        delete(cache, "b")
    assert left(cache) == "c"


@pytest.mark.parametrize("committing", [transaction.atomic, executed])
def test_a_robust_hook_stays_robust(cache, committing, caplog):
    def fragile():
        raise OSError

    with committing():
        transaction.on_commit(fragile, robust=True)
        delete(cache, "a")
    assert left(cache) == "bc"
    assert "fragile" in caplog.text


@pytest.mark.parametrize("hook_first", [False, True])
def test_savepoints(cache, committing, hook_first):
    seen = []
    with committing():
        if hook_first:
            transaction.on_commit(lambda: seen.append(left(cache)))
        with pytest.raises(OSError), transaction.atomic():
            transaction.on_commit(lambda: seen.append("rolled back"))
            delete(cache, "a")
            raise OSError
        transaction.on_commit(lambda: seen.append(left(cache)))
        with transaction.atomic():
            delete(cache, "b")
    assert seen == ["ac"] * (1 + hook_first)


@pytest.mark.parametrize("committing", [transaction.atomic, executed])
def test_a_hook_that_invalidates(cache, committing):
    def hook():
        with transaction.atomic():
            delete(cache, "b")

    with committing():
        transaction.on_commit(hook)
        delete(cache, "a")
    assert left(cache) == "c"


def test_an_unconfirmed_invalidation_raises_after_all_were_tried(open_cache, committing):
    cache = open_cache(f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(BackendUnavailable), committing():
        for key in "ab":
            delete(cache, key, wait=True)
    assert set(cache._engine.shared.health.undelivered) == {b"k:a", b"k:b"}


def test_a_capture_has_the_hooks_of_its_block_and_runs_nothing(cache):
    hook = functools.partial(print, "sent")
    with never_committed(), capture() as callbacks:
        transaction.on_commit(hook)
        delete(cache, "a")
    assert (len(callbacks), callbacks[0], callbacks[0].args) == (2, hook, ("sent",))
    assert left(cache) == "abc"


def test_nested_captures_send_only_their_own(cache):
    with never_committed():
        delete(cache, "a")
        with capture(execute=True):
            delete(cache, "b")
            with capture(execute=True):
                delete(cache, "c")
            assert left(cache) == "ab"
        assert left(cache) == "a"


def test_a_real_commit_sends_again_what_a_capture_sent(cache):
    with transaction.atomic():
        with capture(execute=True):
            delete(cache, "a")
        cache.set("a", "read by another connection before the commit", 60)
    assert left(cache) == "bc"
