"""`cached_batch`."""

import pytest

from cachelayer_conformance.races import PATIENCE, eventually, joiners, results, start, waits_for_lease


def users_of(cache, origin, asked, **options):
    @cache.cached_batch(60, name="users", tags=["user:{id}"], **options)
    def users(ids):
        asked.append(ids)
        value = origin.read()
        return {number: [value, number] for number in ids if number > 0}

    return users


def test_a_batch_loads_only_its_misses_and_remembers_absent_ids(cache, other, origin):
    asked = []
    here, there = users_of(cache, origin, asked), users_of(other, origin, asked)
    assert here([2, -1, 1, 2]) == {2: ["old", 2], 1: ["old", 1]}
    assert list(there([3, 1, -1, 2])) == [3, 1, 2]
    here([1])[1].append("mine")
    assert (here([1, -1]), here([])) == ({1: ["old", 1]}, {})
    assert asked == [[2, -1, 1], [3]]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_overlapping_batches_load_each_id_once(cache, other, origin, elsewhere):
    asked, gate = [], origin.pause()
    first = start(users_of(cache, origin, asked), [1, 2, 3])
    gate.wait()
    second = start(users_of(other if elsewhere else cache, origin, asked), [5, 4, 3, 2])
    eventually(lambda: joiners(cache) or waits_for_lease(other))
    gate.open()
    assert [list(found) for found in results([first, second])] == [[1, 2, 3], [5, 4, 3, 2]]
    assert asked == [[1, 2, 3], [5, 4]]


def test_an_invalidation_during_a_batch_voids_that_id_alone(cache, other, origin):
    asked, gate = [], origin.pause()
    users = users_of(cache, origin, asked)
    batch = start(users, [1, 2, 3])
    gate.wait()
    origin.value = "new"
    other.invalidate_tags("user:1")
    users.invalidate(2)
    gate.open()
    results([batch])
    assert users([1, 2, 3]) == {1: ["new", 1], 2: ["new", 2], 3: ["old", 3]}


def test_a_large_batch(cache, other, origin):
    asked, ids = [], list(range(1, 1300))
    assert list(users_of(cache, origin, asked)(ids)) == list(users_of(other, origin, asked)(ids)) == ids
    assert asked == [ids]


def test_a_failed_batch_leaves_its_ids_to_another_process(cache, other, origin):
    asked, origin.value, gate = [], ConnectionError(), origin.pause()
    first = start(users_of(cache, origin, asked), [1, 2, 3])
    gate.wait()
    origin.value = "new"
    second = start(users_of(other, origin, asked), [1, 2, 3])
    eventually(lambda: waits_for_lease(other))
    gate.open()
    assert isinstance(first.exception(PATIENCE), ConnectionError)
    assert list(second.result(PATIENCE)) == [1, 2, 3]
    assert sorted(number for ids in asked[1:] for number in ids) == [1, 2, 3]
