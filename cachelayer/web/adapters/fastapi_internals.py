"""What FastAPI adds to Starlette: injected arguments, declared parameters and response models."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import Parameter, Signature
from typing import Annotated, Any, get_origin

from fastapi import FastAPI
from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import get_typed_signature
from fastapi.routing import get_request_handler
from fastapi.security import APIKeyQuery, SecurityScopes
from starlette.requests import Request
from starlette.responses import Response
from starlette.websockets import WebSocket

from cachelayer.errors import ConfigError
from cachelayer.web.fingerprints.configuration import added_attributes
from cachelayer.web.http.key_rules import KeyRules, Matcher

FRAMEWORK_TYPES = (SecurityScopes,)
_SERIALIZING = ["include", "exclude", "by_alias", "exclude_unset", "exclude_defaults", "exclude_none"]
_ROUTE_OPTIONS = [
    "status_code",
    "response_class",
    "response_field",
    *(f"response_model_{n}" for n in _SERIALIZING),
]


def asking_for(function: Callable[..., Any], wanted: Mapping[str, type]) -> tuple[Signature, list[str]]:
    """Add a parameter for each type, unless it has one: FastAPI fills only one. Return their names too."""
    signature, names = inspect.signature(function), []
    declared = {name: _class_of(p.annotation) for name, p in get_typed_signature(function).parameters.items()}
    if any(issubclass(cls, WebSocket) for cls in declared.values()):
        raise ConfigError(f"{function.__name__} is a WebSocket endpoint, and this decorator is for HTTP")
    parameters = list(signature.parameters.values())
    for spare, cls in wanted.items():
        name = next((name for name in reversed(declared) if issubclass(declared[name], cls)), spare)
        if name == spare and name not in declared:
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=cls))
        names.append(name)
    return signature.replace(parameters=sorted(parameters, key=lambda p: p.kind)), names


def _class_of(annotation: Any) -> type:
    if get_origin(annotation) is Annotated:
        is_injected = not any(hasattr(note, "dependency") for note in annotation.__metadata__)
        return _class_of(annotation.__origin__) if is_injected else object
    cls = get_origin(annotation) or annotation
    return cls if isinstance(cls, type) else object


def route_in(scope: Any) -> Any:
    """With what the routers that include it have added."""
    route, included = scope.get("route"), scope.get("fastapi", {}).get("effective_route_context")
    return included if included is not None and included.original_route is route else route


def app_parts(scope: Any, rules: KeyRules) -> Iterator[object]:
    """What a factory may have set up. Values from dependencies and middleware count unless ignored."""
    app = scope["app"]
    yield [getattr(app, name, None) for name in ("title", "version", "debug", "extra")]
    yield added_attributes(app, FastAPI())
    yield app.router.lifespan_context, *getattr(app.router, "on_startup", ())
    if rules.ignores_values:
        yield [(each.cls, each.args, each.kwargs) for each in app.user_middleware]
        if dependant := getattr(route_in(scope), "dependant", None):
            ignored = [
                each for each in dependant.dependencies if each.name in rules.ignored or rules.has_own_key
            ]
            yield [app.dependency_overrides.get(call, call) for call in _calls(ignored)]


def _calls(dependants: Iterable[Dependant]) -> Iterator[Any]:
    for dependant in dependants:
        yield dependant.call
        yield from _calls(dependant.dependencies)


def declared_query(scope: Any) -> Matcher | None:
    """The parameters of the endpoint and of its dependencies. None if there may be others."""
    route = route_in(scope)
    if "_cachelayer_query" not in vars(route):
        names = _query_names(route.dependant)
        route._cachelayer_query = None if "*" in names else frozenset(names).__contains__
    return route._cachelayer_query  # type: ignore[no-any-return]


def _query_names(dependant: Dependant) -> set[str]:
    names = {name for below in dependant.dependencies for name in _query_names(below)}
    for below in dependant.dependencies:
        if isinstance(below.call, APIKeyQuery):
            names.add(below.call.model.name)
        elif (below.request_param_name or below.http_connection_param_name) and _reads_the_query(below.call):
            names.add("*")
    for field in dependant.query_params:
        model: Any = field.field_info.annotation
        fields = getattr(model, "model_fields", {field.name: field.field_info})
        for name, info in fields.items():
            names |= {alias for alias in (name, info.alias, info.validation_alias) if isinstance(alias, str)}
        if getattr(model, "model_config", {}).get("extra") == "allow":
            names.add("*")
    return names


def _reads_the_query(dependency: Any) -> bool:
    functions = inspect.unwrap(dependency), type(dependency).__call__, dependency.__init__
    return any(
        {"query_params", "url"} & set(f.__code__.co_names) for f in functions if hasattr(f, "__code__")
    )


async def respond(
    request: Request, injected: Response, view: Callable[[], Any], blocks: bool
) -> tuple[Any, bool]:
    """Have FastAPI itself run the view and serialize its result. Return whether it used `injected`, too."""
    route, results = route_in(request.scope), []

    def passed_on(result: Any, inner: Response) -> Any:
        results.append(result)
        inner.status_code, inner.raw_headers[:] = injected.status_code, injected.raw_headers
        return result

    def blocking(inner: Response) -> Any:
        return passed_on(view(), inner)

    async def awaited(inner: Response) -> Any:
        return passed_on(await view(), inner)

    dependant = Dependant(call=blocking if blocks else awaited, response_param_name="inner", path=route.path)
    handler = get_request_handler(dependant, **{name: getattr(route, name) for name in _ROUTE_OPTIONS})
    response = await handler(request)
    return response, response is not results[0]
