"""Flask views that return data to another decorator or a class, which may yet filter and serialize it.

Such a page holds the data itself, and is handed outward as the view would have handed it.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from flask import Flask, Response
from markupsafe import Markup
from werkzeug import Response as AnyResponse

from cachelayer.backend import Slot
from cachelayer.errors import UncacheableValue
from cachelayer.serialization.codec import Codec
from cachelayer.web.http.adapter import Headers
from cachelayer.web.http.responses import keep_private

_CODEC, _NO_SLOT = Codec("", None), Slot(b"", b"", (), 1)
_OURS = ("cache-status", "link")


class Unfinished(Response):
    """Has the status and headers that the data came with, and the body that Flask would make of it."""

    result: Any

    def packed(self) -> bytes | None:
        parts = self.result if type(self.result) is tuple else [self.result]
        safe = [index for index, part in enumerate(parts) if type(part) is Markup]
        plain = [str.__str__(part) if type(part) is Markup else part for part in parts]
        with suppress(UncacheableValue):
            return _CODEC.encode([plain, safe, parts is self.result], _NO_SLOT, "the view")
        return None


def unpacked(body: bytes) -> Any:
    parts, safe, is_tuple = _CODEC.decode(body, _NO_SLOT)
    for index in safe:
        parts[index] = Markup(parts[index])
    return tuple(parts) if is_tuple else parts[0]


def unfinished(app: Flask, result: Any) -> Any:
    """A tuple may be Flask's, with a status or headers, or mean something else to whoever gets it."""
    data, *rest = result if type(result) is tuple and result else (result,)
    if isinstance(data, AnyResponse | Iterator) or callable(data):
        return app.make_response(result)
    readings: Any = result, ("", *rest), ""
    for reading in readings:
        with suppress(TypeError, ValueError):
            if 100 <= (made := app.make_response(reading)).status_code < 600:
                break
    response = Unfinished(made.response, made.status, made.headers)
    response.result = result
    return response


def finish(headers: Headers, environ: dict[str, Any], response: Response) -> Response:
    for name, value in headers:
        if name.lower() == "cache-control":
            response.headers.setdefault(name, value)
            if value.startswith("private"):
                keep_private(response.headers, is_public=False)
        elif name.lower() == "age":
            response.headers[name] = value
        elif name.lower() in _OURS and value not in response.headers.getlist(name):
            response.headers.add(name, value)
    if response.status_code == 200 and response.is_sequence:
        response.add_etag()
        response.make_conditional(environ)
    return response
