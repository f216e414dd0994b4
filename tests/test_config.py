"""URLs, options and the ways to reach Redis."""

import traceback
from datetime import timedelta
from urllib.parse import quote

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from cachelayer import Cache, ConfigError
from cachelayer.units import to_bytes, to_seconds
from tests.support.servers import RedisServer, free_port

PASSWORD = "s3cr#t@/?: %41"


def settings(cache):
    return cache._engine.settings


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        (5, 5),
        (0.5, 0.5),
        ("30", 30),
        ("500ms", 0.5),
        ("1h30m", 5400),
        (" 1 h 30 min ", 5400),
        ("1.5H", 5400),
        ("31 days", 2_678_400),
        (timedelta(minutes=1), 60),
    ],
)
def test_durations(duration, seconds):
    assert to_seconds(duration, "ttl") == seconds


@pytest.mark.parametrize(
    "duration",
    [
        0,
        -1,
        "0s",
        "-5s",
        float("nan"),
        float("inf"),
        10**400,
        True,
        "",
        "1h30",
        "1M",
        "1,5h",
        "m",
        [],
        timedelta(),
    ],
)
def test_bad_durations(duration):
    with pytest.raises(ConfigError, match="ttl="):
        to_seconds(duration, "ttl")


def test_sizes():
    assert [to_bytes(size, "size") for size in (5, "5", "1KiB", "1.5 MB", "2g", 1e6)] == [
        5,
        5,
        1024,
        1_500_000,
        2**31,
        10**6,
    ]


def test_arguments_beat_the_url_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("CACHELAYER_URL", "memory://?timeout=2s&namespace=url")
    for name, value in {"NAMESPACE": "env", "TIMEOUT": "3", "LOCAL_ENTRIES": "0", "PORT": "not ours"}.items():
        monkeypatch.setenv(f"CACHELAYER_{name}", value)
    chosen = settings(Cache(namespace="argument"))
    assert (chosen.namespace, chosen.timeout, chosen.local_entries, chosen.max_staleness) == (
        "argument",
        2,
        0,
        1,
    )
    monkeypatch.setenv("CACHELAYER_NAMSPACE", "typo")
    with pytest.raises(ConfigError, match="did you mean 'CACHELAYER_NAMESPACE'"):
        Cache()


@pytest.mark.parametrize("table", ["", "[cachelayer]", "[project]\nname = 'x'\n[tool.cachelayer]"])
def test_from_a_toml_file(tmp_path, table):
    path = tmp_path / "cache.toml"
    path.write_text(f'{table}\nurl = "memory://"\nlocal-bytes = "1MiB"\n', encoding="utf-8-sig")
    assert settings(Cache.from_config(path)).local_bytes == 2**20


def test_from_a_mapping():
    for mapping in (
        {"namespace": "shop"},
        {"CACHELAYER_NAMESPACE": "shop", "DEBUG": True},
        {"CACHELAYER": {"NAMESPACE": "shop"}},
    ):
        assert settings(Cache.from_config(mapping)).namespace == "shop"
    with pytest.raises(ConfigError, match="did you mean 'url'"):
        Cache.from_config({"uri": "memory://"})
    with pytest.raises(ConfigError, match=r"missing\.toml"):
        Cache.from_config("missing.toml")


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("localhost:6379", {}, "with a scheme"),
        ("", {}, "with a scheme"),
        ("reddis://host", {}, "there are .*memory://.*redis://"),
        ("redis://:s3cr#t@host", {}, "%23"),
        ("redis://:s3cr@t@host", {}, "%40"),
        ("redis://:s3cr/t@host", {}, "%2F"),
        ("redis://:s3cr?t=1@host", {}, "%3F"),
        ("redis://user:s3cr", {}, "host:port"),
        ("redis://host:99999", {}, "65535"),
        ("redis://a,b", {}, "one host"),
        ("redis://:s3cr@host/zero", {}, "database number"),
        ("redis://host/1?db=2", {}, "one database number"),
        ("redis://:s3cr@host?timout=1", {}, "did you mean 'timeout'"),
        ("redis://host?timeout=soon", {}, "the URL's timeout='soon'"),
        ("redis://host?ssl_ca_certs=x", {}, "needs a rediss://"),
        ("rediss://host?ssl_ca_certs=missing.pem", {}, "can't load"),
        ("memcached://", {}, "memcached://host:port"),
        ("memcached://user:s3cr@host", {}, "no path or password"),
        ("memcached://a,b?weights=1", {}, "for each host"),
        ("memcached://a,a:11211", {}, "twice"),
        ("memcached://a?ssl=maybe", {}, "true or false"),
        ("memcached://a", {"bus": "tracking"}, "can't take that bus"),
        ("memcached://a", {"bus": "redis://:s3cr#t@host"}, "%23"),
        ("redis://a", {"bus": "redis://b"}, "can't take that bus"),
        ("redis://a", {"bus": "trackin"}, "'tracking' or"),
        ("redis://a", {"password": "s3cr"}, "goes in the URL"),
        ("redis+sentinel://a,b", {}, "<service>"),
        ("redis+cluster://a/1", {}, "no database"),
        ("memory://", {"local_bytes": 64}, "'64MiB'"),
        ("unix://redis.sock", {}, "three slashes"),
        ("memory://", {"local_entires": 1}, "did you mean 'local_entries'"),
        ("memory://", {"local_entries": -1}, "whole number"),
        ("memory://", {"local_bytes": "lots"}, "not a size"),
        ("memory://", {"namespace": "a b"}, "namespace must be"),
        ("memory://", {"pickle_secret": "s3cr"}, "at least 16"),
    ],
)
def test_bad_settings_name_the_cause_and_no_secret(url, options, message):
    with pytest.raises(ConfigError, match=message) as caught:
        Cache(url, **options)
    assert "s3cr" not in "".join(traceback.format_exception(caught.value))


@given(
    st.sampled_from(
        [
            "redis://",
            "rediss://",
            "unix://",
            "memory://",
            "memcached://",
            "redis+cluster://",
            "redis+sentinel://",
        ]
    ),
    st.text("a1:/@?=&[],.%# é", max_size=20),
)
def test_any_url_gives_a_cache_or_a_config_error(scheme, rest):
    """Making a cache doesn't connect."""
    try:
        assert repr(Cache(scheme + rest)).startswith("Cache(")
    except Exception as error:
        assert isinstance(error, ConfigError)


def assert_works(connect, url):
    cache, other = connect(url), connect(url)
    assert cache.get_or_load("key", lambda: 1, 60) == other.get("key") == 1
    assert cache.delete("key", wait=True)
    assert (other.get("key"), cache.stats().errors) == (None, 0)
    return cache


def test_a_unix_socket_and_a_database_number(connect, server):
    assert assert_works(connect, f"unix://{server.socket_path}?db=3")._engine.shared.listener.hears_messages
    assert list(server.client.info("keyspace")) == ["db3"]


def test_databases_do_not_hear_each_other(connect, server):
    first, second = connect(server.url), connect(server.url.removesuffix("0") + "1")
    first.get("key"), second.get("key")
    assert len(server.client.pubsub_channels()) == 2


@pytest.mark.parametrize("channels", ["&{namespace}:*", "resetchannels"])
def test_an_acl_user_with_the_documented_rights_or_without_the_channel(connect, server, namespace, channels):
    rules = [f"~{namespace}:*", channels.format(namespace=namespace), "+@all", "-@dangerous", "+info"]
    server.client.execute_command("ACL", "SETUSER", "app", "on", f">{PASSWORD}", *rules)
    assert_works(connect, f"redis://app:{quote(PASSWORD, safe='')}@127.0.0.1:{server.port}/0")


def test_a_password(connect, server, caplog):
    server.client.config_set("requirepass", PASSWORD)
    cache = assert_works(connect, f"redis://:{quote(PASSWORD, safe='')}@127.0.0.1:{server.port}")
    server.kill()
    cache.delete("key")
    assert "s3cr" not in repr(cache._engine.settings) + repr(getattr(cache, "_cache", cache)) + caplog.text


@pytest.mark.parametrize(
    ("credentials", "database", "cure"),
    [
        ("", 0, "password"),
        (":s3cr-wrong@", 0, "password"),
        ("no-info:s3cr@", 0, r"\+info"),
        (":s3cr@", 99, "database number"),
    ],
)
def test_a_rejected_connection_is_a_config_error(connect, server, caplog, credentials, database, cure):
    server.client.execute_command(
        "ACL", "SETUSER", "no-info", "on", ">s3cr", "~*", "&*", "+@all", "-@dangerous"
    )
    server.client.config_set("requirepass", "s3cr")
    cache = connect(f"redis://{credentials}127.0.0.1:{server.port}/{database}")
    for use in (lambda: cache.delete("key"), lambda: cache.get("key"), cache.cached(60)(lambda: 1)):
        with pytest.raises(ConfigError, match=cure) as caught:
            use()
        assert "s3cr" not in str(caught.value) + caplog.text


def test_a_password_that_stops_working_is_an_outage(connect, server):
    cache = connect(server.url, local_entries=0)
    cache.set("key", 1, 60)
    server.client.config_set("requirepass", "s3cr")
    server.client.client_kill_filter(_type="normal")
    assert [cache.get_or_load("key", lambda: 2, 60) for _ in range(3)] == [2] * 3


def test_tls(connect, cleanup, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "cert.pem"
    )
    files = "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-ca-cert-file", ca
    cleanup.enter_context(RedisServer("--tls-port", port, *files))
    url = f"rediss://127.0.0.1:{port}?ssl_certfile={pem}"
    assert assert_works(connect, f"{url}&ssl_ca_certs={ca}")._engine.shared.listener.hears_messages
    with pytest.raises(ConfigError, match="ssl_ca_certs"):
        connect(url).get("key")


@pytest.mark.parametrize("name", ["SSL", "PASSWORD", "REDIS_URL"])
def test_a_variable_that_belongs_in_the_url_is_not_ignored(monkeypatch, name):
    monkeypatch.setenv(f"CACHELAYER_{name}", "true")
    with pytest.raises(ConfigError, match=f"CACHELAYER_{name} isn't read"):
        Cache("redis://cache.example")


def test_the_tail_of_a_password_with_an_ampersand_is_not_shown():
    with pytest.raises(ConfigError, match="%26") as raised:
        Cache("redis://cache.example?password=ab&Zq9tail=x")
    assert "Zq9" not in str(raised.value)
