"""Run all, or those named: python -m benchmarks [local shared nodes stampede hit_ratio memory]."""

import platform
import sys
from importlib import import_module

from tests.support.servers import RedisServer

with RedisServer() as server:
    redis_version = server.client.info()["redis_version"]
    print(f"Python {platform.python_version()}, {platform.machine()}, Redis {redis_version}")
    for name in sys.argv[1:] or ["local", "shared", "nodes", "stampede", "hit_ratio", "memory"]:
        import_module(f"benchmarks.{name}").main(server)
