"""For Alembic."""

from cachelayer.db.dialects.base import OURS


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """Keep Alembic's autogenerate from dropping the outbox. Pass it to `context.configure`.

    Args:
        name: The name of something in the database.
        type_: What it is, such as `"table"` or `"schema"`.
        parent_names: Unused.

    Returns:
        False for what `install_triggers` has added.
    """
    return not (type_ in ("schema", "table") and f"{name}_".startswith(OURS))
