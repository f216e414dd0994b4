"""One Redis server: how to reach it, and what its errors mean."""

import ssl
from collections.abc import Callable
from typing import Any

import hiredis
from redis.connection import DefaultParser
from redis.exceptions import AuthenticationError, NoPermissionError, ReadOnlyError, RedisError, ResponseError

from cachelayer.backend import Context, Refused
from cachelayer.errors import BackendUnavailable, CacheError, ConfigError
from cachelayer_redis.scripts import CONNECT

TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")
pack_command: Callable[[tuple[Any, ...]], bytes] = hiredis.pack_command
BROKEN = (OSError, RedisError, hiredis.HiredisError)
_LAYOUT = 1
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def new_reader() -> hiredis.Reader:
    """Its error replies are redis-py's exceptions, returned rather than raised."""
    return hiredis.Reader(replyError=DefaultParser.parse_error)


class Server:
    def __init__(self, context: Context) -> None:
        address, options = context.address, context.address.options
        self.name = str(address)
        self.timeout = context.timeout
        self.path = address.path if address.scheme == "unix" else None
        if self.path == "" or (self.path and address.hosts):
            raise ConfigError("a unix URL has three slashes and a path: unix:///run/redis/redis.sock?db=0")
        if len(address.hosts) > 1:
            raise ConfigError(f"{address.scheme}:// takes one host")
        host, port = address.hosts[0] if address.hosts else ("localhost", None)
        self.host, self.port = host, port or 6379
        numbers = {options.get("db", ""), "" if self.path else address.path.strip("/")} - {""} or {"0"}
        if len(numbers) > 1 or not (db := numbers.pop()).isdecimal() or len(db) > 9:
            raise ConfigError("the URL must have one database number, as in redis://host:6379/0")
        self.db = int(db)
        self._username = address.username or options.get("username")
        self._password = address.password or options.get("password")
        if self._username and not self._password:
            self._password = ""
        self._tls_options = {name: options[name] for name in TLS_OPTIONS if name in options}
        if self._tls_options and address.scheme != "rediss":
            raise ConfigError(f"{next(iter(self._tls_options))} needs a rediss:// URL")
        self.tls = self._tls_context() if address.scheme == "rediss" else None

        self.prefix = f"{context.namespace}:#{_LAYOUT}:".encode()
        self.log_key = self.prefix + b"log"
        self.channel = self.prefix + b"db%d" % self.db  # Channels span databases.
        self.has_worked = False

    def _tls_context(self) -> ssl.SSLContext:
        options = self._tls_options
        requirement = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
        check_hostname = _BOOLEANS.get(options.get("ssl_check_hostname", "true").lower())
        if requirement not in ("required", "none") or check_hostname is None:
            raise ConfigError(
                "ssl_cert_reqs is 'required' or 'none', and ssl_check_hostname is 'true' or 'false'"
            )
        try:
            context = ssl.create_default_context(cafile=options.get("ssl_ca_certs"))
            if "ssl_certfile" in options:
                context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"))
        except (OSError, ValueError) as error:
            raise ConfigError(f"can't load ssl_ca_certs, ssl_certfile or ssl_keyfile: {error}") from None
        context.check_hostname = check_hostname and requirement == "required"
        if requirement == "none":
            context.verify_mode = ssl.CERT_NONE
        return context

    def greeting(self) -> list[tuple[Any, ...]]:
        """What a new connection sends, one command after the other."""
        commands: list[tuple[Any, ...]] = []
        if self._password is not None:
            commands.append(("AUTH", *([self._username] if self._username else []), self._password))
        if self.db:
            commands.append(("SELECT", self.db))
        return [*commands, ("EVAL", CONNECT.text, 1, self.log_key)]

    def failure(self, error: BaseException, connecting: bool = False) -> CacheError:
        """Translate an error. One that only configuration can cure says so, unless this cache has worked."""
        text = str(error) or type(error).__name__
        if self._password and len(self._password) > 3:
            text = text.replace(self._password, "***")
        text = text.partition(", with args beginning")[0][
            :200
        ]  # Redis quotes an unknown command's arguments.
        connecting = connecting or isinstance(error, AuthenticationError)
        if connecting and not self.has_worked and (cure := _cure(error, text)):
            return ConfigError(f"{self.name} rejected the connection ({text}): {cure}")
        alive = isinstance(error, ResponseError) and not isinstance(error, ReadOnlyError) and not connecting
        return (Refused if alive else BackendUnavailable)(f"{self.name}: {text}")


def _cure(error: BaseException, text: str) -> str | None:
    if isinstance(error, AuthenticationError) or "AUTH" in text or "unauthenticated" in text:
        return "check the user name and password, as in redis://user:password@host or redis://:password@host"
    if isinstance(error, NoPermissionError) or "user executing the script" in text or "ACL" in text:
        return "the user needs ~<namespace>:* &<namespace>:* +@all -@dangerous +info"
    if "DB index" in text:
        return "check the database number"
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return "check the host name, and name a private authority's certificate with ?ssl_ca_certs=<file>"
    return None
