"""Flask views that return data to another decorator or a class, which may yet filter and serialize it.

Such a page holds the data itself, and is handed outward as the view would have handed it.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from flask import Flask, Response
from werkzeug import Response as AnyResponse

from cachelayer.backend import Slot
from cachelayer.core.codec import Codec
from cachelayer.errors import UncacheableValue
from cachelayer.web.visit import Headers

_CODEC, _NO_SLOT = Codec("", None), Slot(b"", b"", (), 1)
_OURS = ("age", "cache-control", "cache-status", "link")


class Unfinished(Response):
    """Has the status and headers that the data came with, and the body that Flask would make of it."""

    result: Any

    def packed(self) -> bytes | None:
        data, *rest = parts = self.result if type(self.result) is tuple else (self.result,)
        plain = [str.__str__(data) if isinstance(data, str) else data, *rest]
        with suppress(UncacheableValue):
            return _CODEC.encode(tuple(plain) if parts is self.result else plain[0], _NO_SLOT, "the view")
        return None


def unfinished(app: Flask, result: Any) -> Any:
    data, *rest = result if type(result) is tuple and result else (result,)
    if isinstance(data, AnyResponse | Iterator) or callable(data):
        return app.make_response(result)
    try:
        made = app.make_response(result)
    except TypeError:  # It isn't Flask that will serialize this.
        without_data: Any = ("", *rest) if rest else ""
        made = app.make_response(without_data)
    response = Unfinished(made.response, made.status, made.headers)
    response.result = result
    return response


def unpacked(body: bytes) -> Any:
    return _CODEC.decode(body, _NO_SLOT)


def finish(headers: Headers, environ: dict[str, Any], response: Response) -> Response:
    for name, value in headers:
        if name.lower() == "cache-control" and name in response.headers:
            if value.startswith("private"):
                response.cache_control.private, response.cache_control.public = True, False
        elif name.lower() in _OURS and value not in response.headers.getlist(name):
            response.headers.add(name, value)
    if response.status_code == 200 and response.is_sequence:
        response.add_etag()
        response.make_conditional(environ)
    return response
