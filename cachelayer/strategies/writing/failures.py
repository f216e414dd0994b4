"""Whose fault a failed save is."""

_ERRORS_OF_DATA = {"ValueError", "TypeError", "LookupError", "ArithmeticError", "IntegrityError", "DataError"}
_ERRORS_OF_OUTAGE = {"OSError", "OperationalError", "InterfaceError", "ConfigError"}


def is_about_data(error: Exception) -> bool:
    return _is_named(error, _ERRORS_OF_DATA) and not is_outage(error)


def is_outage(error: Exception) -> bool:
    return _is_named(error, _ERRORS_OF_OUTAGE)


def _is_named(error: Exception, names: set[str]) -> bool:
    """By name, as each database driver has classes of its own with the names of PEP 249."""
    return any(cls.__name__ in names for cls in type(error).__mro__)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500].encode(errors="replace").decode()
