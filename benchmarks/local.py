"""Hits in the local tier, with Redis behind it."""

import threading
from datetime import date
from uuid import uuid4

import cachebox
import cachetools

from benchmarks.samples import LARGER, SMALL, Query
from benchmarks.timing import compare, heading
from cachelayer import Cache


def boxed(postprocess=None):
    return lambda function: cachebox.cached(cachebox.TTLCache(1000, 600), postprocess=postprocess)(function)


def locked():
    return cachetools.cached(cachetools.TTLCache(100_000, 600), lock=threading.Lock())


def function_of(parameters, is_async=False, value="value"):
    namespace = {"value": value, "__name__": __name__}
    exec(f"{'async ' * is_async}def function({parameters}): return value", namespace)
    return namespace["function"]


def main(server):
    with Cache(server.url, namespace="local") as cache:

        def pair(path, peer_name, peer, function, call, target=None, **names):
            names |= {"ours": cache.cached(600, name=path)(function), "peer": peer(function)}
            compare(path, peer_name, call.format("ours"), call.format("peer"), names, target)

        heading("Local hit")
        for face, prefix in (("sync", ""), ("async", "await ")):
            for parameters, arguments in (("a", "7"), ("a, b", "7, 'home'"), ("a, b, c", "7, 'home', 2030")):
                function = function_of(parameters, bool(prefix))
                pair(
                    f"{face} `f({arguments})`", "cachebox", boxed(), function, f"{prefix}{{}}({arguments})", 2
                )
        pair("sync `f(a=7, b='home')`", "cachebox", boxed(), function_of("a, b"), "{}(a=7, b='home')", 2)

        deep, shallow = (
            boxed(cachebox.postprocess_deepcopy_mutables),
            boxed(cachebox.postprocess_copy_mutables),
        )
        small = function_of("a", value=SMALL)
        pair("small nested dict", "cachebox, deep copy", deep, small, "{}(7)", 3)
        pair("the same", "cachebox, shallow copy (not isolated)", shallow, small, "{}(7)")
        for path, value in LARGER.items():
            pair(path, "cachebox, deep copy", deep, function_of("a", value=value), "{}(7)")

        for argument in ((7, "home"), uuid4(), date(2030, 1, 1), Query(7, "home")):
            kind = "dataclass" if isinstance(argument, Query) else type(argument).__name__
            pair(
                f"{kind} argument",
                "cachetools",
                locked(),
                function_of("a"),
                "{}(argument)",
                1,
                argument=argument,
            )

        class Agency:
            number = 7

            def __cache_key__(self):
                return self.number

            ours = cache.cached(600)(function_of("self, a"))
            peer = locked()(function_of("self, a"))

        names = {"agency": Agency(), "cache": cache, "lock": threading.Lock()}
        compare("method", "cachetools", "agency.ours(7)", "agency.peer(7)", names, 1)
        names["table"] = cachetools.TTLCache(100_000, 600)
        names["table"]["key"] = "value"
        cache.set("key", "value", 600)
        compare(
            "`cache.get`",
            "cachetools",
            "cache.get('key')",
            "lock.acquire(); table['key']; lock.release()",
            names,
            1,
        )
