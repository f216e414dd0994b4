"""The `cached` tag of Django's templates."""

import re
from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any

from django.template import (
    Context,
    Engine,
    Node,
    TemplateSyntaxError,
    Variable,
    VariableDoesNotExist,
    engines,
)
from django.template.base import UNKNOWN_SOURCE, FilterExpression, Parser, Token
from django.template.loader_tags import BLOCK_CONTEXT_KEY
from django.urls import get_script_prefix, get_urlconf
from django.utils.safestring import SafeString

from cachelayer.backend import run
from cachelayer.errors import ConfigError
from cachelayer.serialization.keys import digest
from cachelayer.web.adapters.django_internals import active_settings, problem
from cachelayer.web.django.context_reads import OuterVariables
from cachelayer.web.fragments.arguments import cache_under, django_backend, read_seconds, read_tags, vary_key
from cachelayer.web.fragments.dependencies import Dependencies
from cachelayer.web.fragments.fragment import Fragment, Render

_OPTION = re.compile(r"(\w+)=(.*)", re.DOTALL)
_FIELD = re.compile(r"\{([\w.]+)\}")
_USES_BLOCKS = re.compile(r"^block\s|\bblock\.super\b")


class CachedNode(Node):
    """`{% cached ttl name [vary ...] [tags=...] [using=...] %}`"""

    def __init__(self, parser: Parser, token: Token) -> None:
        tag, *words = token.split_contents()
        options = _take_options(tag, words)
        if len(words) < 2 or not (name := words[1].strip("\"'")):
            raise TemplateSyntaxError(f'{tag!r} needs a ttl and a name, as in {{% {tag} "10m" "menu" %}}')
        self._ttl, *self._vary = map(parser.compile_filter, (words[0], *words[2:]))
        self._using = parser.compile_filter(options["using"]) if "using" in options else None
        self._tags = parser.compile_filter(options["tags"]) if "tags" in options else None
        if _is_literal(self._ttl):
            try:
                read_seconds(self._ttl.var)
            except ConfigError as error:
                raise TemplateSyntaxError(str(error)) from None

        ahead: list[Any] = list(parser.tokens)  # The last token comes first.
        self.nodelist = parser.parse((f"end{tag}",))
        parser.delete_first_token()
        body = ahead[len(parser.tokens) :]
        source = tuple((each.token_type.value, _plain(each.contents)) for each in (token, *body))
        template = getattr(parser.origin, "template_name", None)
        self._fragment = Fragment(name, (_plain(template), len(ahead), digest(source)))
        self._uses_blocks = any(_USES_BLOCKS.search(each.contents) for each in body)
        self._has_name = template is not None

    def render(self, context: Context) -> str:
        return self._render_with(django_backend(self._using and self._using.resolve(context)), context)

    def _render_with(self, backend: Any, context: Context) -> str:
        engine, variables = cache_under(backend)._engine, OuterVariables(context)
        vary = [each.resolve(context) for each in self._vary]
        dependencies = Dependencies(variables.find_request, variables.find)
        render = Render(
            read_seconds(self._ttl.resolve(context)),
            vary,
            (self._vary_key(vary), self._state(context)),
            self._resolve_tags(context),
            dependencies,
            partial(self._render_block, context),
            partial(variables.tracking, dependencies),
            self._more_names(backend, vary),
        )
        return SafeString(run(self._fragment.serve(engine, engine.blocking, render)))

    def _render_block(self, context: Context) -> str:
        with context.push():  # A hit sets no variables, so a miss mustn't either.
            return self.nodelist.render(context)

    def _vary_key(self, vary: list[object]) -> Hashable:
        return vary_key(vary)

    def _more_names(self, backend: Any, vary: list[object]) -> tuple[bytes, ...]:
        return ()

    def _state(self, context: Any) -> Hashable:
        """What changes the block's output from outside, apart from variables and the cache's scope."""
        template, overrides = context.template, None
        if self._uses_blocks and (inherited := context.render_context.get(BLOCK_CONTEXT_KEY)):
            overrides = tuple(
                (name, *(_plain(node.origin.template_name) for node in nodes))
                for name, nodes in inherited.blocks.items()
            )
        is_unnamed = not self._has_name or (self._uses_blocks and template.origin.name == UNKNOWN_SOURCE)
        return (
            _name_of(template.engine),
            _digest_of(template.source) if is_unnamed else None,
            overrides,
            hasattr(context, "request"),  # Without one, the block's reads of it can't be seen.
            context.autoescape,
            context.use_l10n,
            context.use_tz,
            *((get_script_prefix(), str(get_urlconf())) if problem() else active_settings()),
        )

    def _resolve_tags(self, context: Context) -> tuple[str, ...]:
        if self._tags is None:
            return ()
        if not _is_literal(self._tags):
            return read_tags(self._tags.resolve(context))

        def fill_in(field: re.Match[str]) -> str:
            try:
                return str(Variable(field[1]).resolve(context))
            except VariableDoesNotExist:
                raise ConfigError(f"{field[0]} in a fragment's tags is not in the context") from None

        return read_tags([_FIELD.sub(fill_in, tag.strip()) for tag in str(self._tags.var).split(",")])


def _take_options(tag: str, words: list[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for word in list(words):
        if option := _OPTION.fullmatch(word):
            if option[1] not in ("tags", "using") or option[1] in options or not option[2]:
                raise TemplateSyntaxError(f"{tag!r} takes tags=... and using=..., once each, not {word}")
            options[option[1]] = option[2]
            words.remove(word)
    return options


def _plain(text: object) -> str:
    """A key can't hold a `SafeString`, such as the name in an `{% include %}`."""
    return str.__str__(str(text))


def _is_literal(expression: FilterExpression) -> bool:
    return isinstance(expression.var, str) and not expression.filters


@lru_cache(100)
def _name_of(engine: Engine) -> Hashable:
    """Two engines may find different templates under one name. An alias is the same on every host."""
    aliases = [each.name for each in engines.all() if getattr(each, "engine", None) is engine]
    return aliases[0] if aliases else digest(repr(engine))


@lru_cache(100)
def _digest_of(source: str) -> bytes:
    return digest(_plain(source))
