"""The `cachelayer` command."""

import argparse
import sys

from cachelayer.errors import CacheError


def main() -> int:
    parser = argparse.ArgumentParser(prog="cachelayer")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "send a burst of callers to a heavy page, without and with the cache"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--url", default="memory://", help="with a server's URL, it runs in several processes")
    arguments = parser.parse_args()

    from cachelayer.admin.demo import run_demo

    try:
        run_demo(arguments.url)
    except CacheError as error:
        print(f"cachelayer: {error}", file=sys.stderr)
        return 1
    return 0
