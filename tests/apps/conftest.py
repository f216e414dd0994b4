"""Each test module names its site's package in `PACKAGE`."""

from functools import partial

import pytest

from tests.apps.sites import Site
from tests.support.postgres import PostgresServer

_hit_ratios = []


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="module")
def new_site(request, postgres, shared_redis, tmp_path_factory):
    return partial(Site, request.module.PACKAGE, postgres, shared_redis, tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="module")
def seeded(new_site):
    """Migrations are slow, so the other sites copy this one's database."""
    site = new_site()
    site.manage("migrate")
    site.seed()
    return site


@pytest.fixture(scope="module")
def site_without_triggers(new_site, seeded):
    with new_site(copy_of=seeded) as site:
        yield site.serve()


@pytest.fixture(scope="module")
def site_with_triggers(new_site, seeded):
    with new_site(copy_of=seeded) as site:
        site.install_triggers()
        yield site.serve()


@pytest.fixture(scope="module")
def whole_site(new_site, seeded):
    """The app's own URLs and views, cached by the middleware."""
    with new_site(copy_of=seeded, settings="middleware_settings") as site:
        site.install_triggers()
        yield site.serve()


@pytest.fixture(params=["without_triggers", "with_triggers"])
def site(request):
    return request.getfixturevalue(f"site_{request.param}")


@pytest.fixture
def report_hits(request):
    """Print a hit ratio after the tests."""

    def report(what, hits):
        _hit_ratios.append(f"{request.node.name}: {what}: {sum(hits)} of {len(hits)}")

    return report


def pytest_terminal_summary(terminalreporter):
    if _hit_ratios:
        terminalreporter.section("hits")
        terminalreporter.line("\n".join(_hit_ratios))
