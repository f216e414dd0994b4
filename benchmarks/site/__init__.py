"""A whole site behind the cache: hits in this process, hits through real servers, and a crawl."""


def main(server):
    from benchmarks.site import crawl, hits, throughput  # The servers' environment lacks what these import.

    for part in (hits, throughput, crawl):
        part.main(server)
