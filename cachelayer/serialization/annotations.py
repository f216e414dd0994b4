"""A type annotation as text that is equal for equivalent spellings, and in every process.

Classes go by their bare names, so a name that is imported only for type checkers reads the same.
"""

import ast
import builtins
import sys
import typing
from collections.abc import Iterable
from types import ModuleType, UnionType
from typing import Any

_MISSING: Any = object()
_TRANSPARENT = {"Annotated", "Final", "ReadOnly"}

_Members = frozenset[str]
"""Of a union. Any other type is its only member."""


def type_text(annotation: object, module: str) -> str:
    """`module` is where names in a string are looked up. Nothing is evaluated or imported."""
    return _text(_Reader(module, ()).of_object(annotation))


def _text(members: _Members) -> str:
    return "|".join(sorted(members))


def _one(text: str) -> _Members:
    return frozenset({text})


def _applied(head: str, arguments: list[_Members]) -> _Members:
    if head in _TRANSPARENT:
        return arguments[0]
    if head in ("Union", "Optional", "Literal"):
        return frozenset(["None"] if head == "Optional" else []).union(*arguments)
    return _one(f"{head}[{','.join(map(_text, arguments))}]")


def _literal(value: object) -> _Members:
    is_plain = value is None or type(value) in (str, bytes, int, bool)
    return _one(repr(value) if is_plain else str(getattr(value, "name", "")))


class _Reader:
    def __init__(self, module: str, open_names: tuple[str, ...]) -> None:
        self._module, self._open_names = module, open_names

    def _inside(self, name: str, module: str) -> "_Reader":
        """An alias may refer to itself."""
        return _Reader(module, (*self._open_names, name))

    def of_object(self, hint: Any) -> _Members:
        if isinstance(hint, str | typing.ForwardRef):
            source = hint if isinstance(hint, str) else hint.__forward_arg__
            try:
                return self._of_node(ast.parse(source.strip(), mode="eval").body)
            except (SyntaxError, ValueError):
                return _one(source)
        if hint is None or hint is type(None):
            return _one("None")
        if type(hint) is int:  # A size, as in `Vector[3]`.
            return _literal(hint)
        if isinstance(hint, list):
            return _applied("", list(map(self.of_object, hint)))
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is None or origin is hint:
            return self._of_name(hint)
        head = "Union" if origin is UnionType else _text(self.of_object(origin))
        if not arguments:
            return _one(head)
        read = _literal if head == "Literal" else self.of_object
        return _applied(head, list(map(read, arguments[:1] if head in _TRANSPARENT else arguments)))

    def _of_name(self, hint: Any) -> _Members:
        name = str(getattr(hint, "__name__", type(hint).__name__))
        if name in self._open_names:
            return _one(name)
        inner = self._inside(name, getattr(hint, "__module__", self._module))
        if type(hint).__name__ == "TypeAliasType":
            try:
                return inner.of_object(hint.__value__)
            except NameError:
                return _one(name)
        if isinstance(hint, typing.NewType):
            return _applied(name, [inner.of_object(hint.__supertype__)])
        if isinstance(hint, type) and hasattr(hint, "__required_keys__"):  # A TypedDict is stored as a dict.
            fields = sorted(own_annotations(hint).items())
            return _applied(name, [_applied(key, [inner.of_object(part)]) for key, part in fields])
        generic = isinstance(hint, type) and vars(hint).get("__pydantic_generic_metadata__")
        if generic and generic["origin"]:
            return _applied(generic["origin"].__name__, list(map(self.of_object, generic["args"])))
        return _one(name)

    def _of_node(self, node: ast.expr) -> _Members:
        match node:
            case ast.Constant(value):
                return self.of_object(value)
            case ast.BinOp(left, ast.BitOr(), right):
                return self._of_node(left) | self._of_node(right)
            case ast.List(items):
                return _applied("", list(map(self._of_node, items)))
            case ast.Subscript(value, inside):
                head = _text(self._of_node(value))
                items = inside.elts if isinstance(inside, ast.Tuple) else [inside]
                return _applied(head, list(map(_literal_node if head == "Literal" else self._of_node, items)))
            case ast.Name(name) | ast.Attribute(_, name):
                found, source = self._look_up(node), f"`{ast.unparse(node)}`"
                if found is _MISSING or source in self._open_names:
                    return _one(name)
                return self._inside(source, self._module).of_object(found)
        return _one(ast.unparse(node))

    def _look_up(self, node: ast.expr) -> object:
        places: Iterable[object] = ()
        if isinstance(node, ast.Name):
            name, places = node.id, (sys.modules.get(self._module), builtins)
        elif isinstance(node, ast.Attribute):
            name, places = node.attr, [self._look_up(node.value)]
        for place in places:
            is_namespace = issubclass(type(place), ModuleType | type)
            # Not vars(): it would wake a lazy module.
            if is_namespace and name in (names := object.__getattribute__(place, "__dict__")):
                return names[name]
        return _MISSING


def _literal_node(node: ast.expr) -> _Members:
    return _one(node.attr if isinstance(node, ast.Attribute) else ast.unparse(node))


def own_annotations(cls: type) -> dict[str, Any]:
    """Without those of its bases, and without failing on a name that isn't defined."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    found = vars(cls).get("__annotations__")  # In a C class, it may be a descriptor for its instances.
    return dict(found) if isinstance(found, dict) else {}
