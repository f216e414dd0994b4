"""A replacement for Django's `cache` tag library, so that `{% cache %}` works as `{% cached %}` does."""

from collections.abc import Hashable
from typing import Any

from django.core.cache.utils import make_template_fragment_key
from django.template import Context, Library
from django.template.base import Parser, Token
from django.templatetags.cache import CacheNode

from cachelayer.errors import UncacheableArgument
from cachelayer.serialization.names import key_name
from cachelayer.web.django.backend import DjangoCache
from cachelayer.web.django.fragments import CachedNode
from cachelayer.web.fragments.arguments import vary_key


class _CacheNode(CachedNode):
    """Keeps working what templates and apps expect of Django's own tag."""

    def __init__(self, parser: Parser, token: Token) -> None:
        super().__init__(parser, token)
        self._spelling = token.split_contents()[2]  # Django keeps the quotes of a name.

    def _render_with(self, backend: Any, context: Context) -> str:
        if isinstance(backend, DjangoCache):
            return super()._render_with(backend, context)
        return CacheNode(self.nodelist, self._ttl, self._spelling, self._vary, self._using).render(context)

    def _vary_key(self, vary: list[object]) -> Hashable:
        try:
            return vary_key(vary)
        except UncacheableArgument:
            return make_template_fragment_key(self._spelling, vary)

    def _more_names(self, backend: Any, vary: list[object]) -> tuple[bytes, ...]:
        """So that deleting Django's key for the fragment invalidates it."""
        return (key_name(backend.make_key(make_template_fragment_key(self._spelling, vary))),)


register = Library()
register.tag("cache", _CacheNode)
