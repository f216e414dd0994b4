"""The admin page, as a Flask blueprint."""

from typing import Any

from flask import Blueprint, current_app, request

from cachelayer.admin.api import MAX_BODY, Api, Authorize
from cachelayer.cache import Cache


def admin_blueprint(
    cache: Cache, *, authorize: Authorize | None = None, token: str | None = None
) -> Blueprint:
    """For `app.register_blueprint(..., url_prefix="/cache")`."""
    api, blueprint = Api(cache, authorize, token), Blueprint("cachelayer", __name__)

    @blueprint.route("/", methods=["GET", "POST"])
    @blueprint.route("/<path:path>", methods=["GET", "POST"])
    def admin(path: str = "") -> Any:
        verdict = authorize and current_app.ensure_sync(authorize)(request)
        headers: Any = request.headers
        return tuple(api.answer(request.method, path, headers, request.stream.read(MAX_BODY + 1), verdict))

    @blueprint.record
    def exempt(setup: Any) -> None:
        """The API has a defence of its own, and no token of Flask-WTF's."""
        if csrf := setup.app.extensions.get("csrf"):
            csrf.exempt(admin)

    return blueprint
