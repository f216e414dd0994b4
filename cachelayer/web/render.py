"""One run of a view, as a loader: it gives a page if others may have it, and None if not."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from cachelayer.backend import run
from cachelayer.runtime.load_context import untracked
from cachelayer.runtime.runtimes import Runtime
from cachelayer.web import pages
from cachelayer.web.options import Setup
from cachelayer.web.pages import Page
from cachelayer.web.visit import Reply, Visit
from cachelayer.web.watching import QUERY, SELF, Watch

_FACTS = "_cachelayer_facts"


class ServerError(Exception):
    """The view answered with a 5xx. That counts as its failing, but the response is its caller's alone."""


class Render:
    def __init__(
        self,
        setup: Setup,
        visit: Visit,
        view: Callable[[], Any],
        query: str,
        incomparable: Mapping[str, object],
    ) -> None:
        self._setup, self._visit, self._view, self._query = setup, visit, view, query
        self.incomparable = dict(incomparable)
        """What the response may depend on, and no key can hold."""
        self.has_run = self.has_failed = False
        self.response: Any = None
        self.raised: Exception | None = None
        """In place of a response."""
        self.reason = ""
        """Why there is no page."""
        self.passed_on: list[tuple[str, str]] = []
        """Headers that are sent, but not kept."""

    def loader(self, runtime: Runtime) -> Callable[[], Any]:
        return self._run if runtime.loop() else lambda: run(self._run())

    async def _run(self) -> Page | None:
        visit, self.has_run, self.has_failed = self._visit, True, True
        self.response = self.raised = None
        watch = Watch(self._setup.rules, self._query, self._note_read)
        with untracked():  # Or every page would depend on the cached session of its first visitor.
            await visit.prepare()
        if visit.instance is not None:
            for fact in (SELF, *(f"self.{name}" for name in visit.own_attributes())):
                watch.note(fact)
        try:
            with visit.watching(watch), visit.watching_session(watch):
                self.response = await visit.render(self._view)
        except Exception as error:
            if (status := visit.status_of(error)) is None:
                # Its waiters get it too, if they would have got the page.
                facts = None if watch.sign else await self._facts(watch)
                vars(error)[_FACTS] = None if self.incomparable else facts
                raise
            self.raised = error
            self._refuse(f"status-{status}", status)
            return None

        setup, policy, reply = self._setup, self._setup.options.policy, visit.take_apart(self.response)
        reason = watch.sign or pages.why_not_kept(reply, setup.max_body, policy.grace > 0)
        if reason or (policy.when and not policy.when(self.response)):
            self._refuse(reason or "when", reply.status)
            return None
        self.has_failed = False
        ttl = min(policy.seconds(self.response), pages.allowed_life(reply.headers))
        page = await self._page(reply, watch, ttl)
        if self.incomparable:
            self._refuse("not-comparable", reply.status)
            return None
        return page

    def _note_read(self, fact: str) -> None:
        if not self._visit.is_slow(fact):
            with untracked():
                self._visit.portrait_of(fact)

    def _refuse(self, reason: str, status: int) -> None:
        self.reason, self.has_failed = reason, status >= 500
        if self.has_failed:
            raise ServerError(f"the view answered with status {status}")

    async def _page(self, reply: Reply, watch: Watch, ttl: float) -> Page:
        is_public = self._setup.rules.public
        for name in pages.varies_on(reply.headers):
            if name != "cookie" or is_public:
                watch.ask_for_header(name)
        self.passed_on = [header for header in reply.headers if pages.is_for_one_request(header[0])]
        headers = pages.kept_headers(reply, self._visit.path, None if QUERY in watch.read else self._query)
        private = (
            headers if is_public and "public" in pages.directives(headers) else pages.made_private(headers)
        )
        facts = await self._facts(watch)
        return Page(
            reply.status,
            headers,
            private,
            reply.body or b"",
            reply.extras,
            time.time(),
            max(ttl, 0.001),
            pages.own_age(reply.headers),
            "s-maxage" not in pages.directives(headers),
            *facts,
        )

    async def _facts(self, watch: Watch) -> tuple[tuple[str, ...], bytes]:
        visit = self._visit
        facts = tuple(sorted({*watch.read, *(visit.lazy.dependencies() if visit.lazy else ())}))
        with untracked():
            digest = await visit.digest_of(facts)
            self.incomparable |= {fact: visit.value_of(fact) for fact in facts if not visit.portrait_of(fact)}
        return facts, digest


async def is_shared(error: Exception, visit: Visit) -> bool:
    """Whether another request's error is this one's too."""
    if _FACTS not in vars(error):  # The view didn't raise it.
        return not isinstance(error, ServerError)
    facts = vars(error)[_FACTS]
    return facts is not None and await visit.digest_of(facts[0]) == facts[1]
