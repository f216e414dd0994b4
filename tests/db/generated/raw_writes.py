"""Writes in plain SQL, with each database's own forms."""

from uuid import UUID

from tests.db.generated.schema import REFERENCES, TABLES, UNIQUE, primary_key


def insert(vendor, table, rows, verb="INSERT"):
    marks = ", ".join([f"({', '.join(['%s'] * len(TABLES[table]))})"] * len(rows))
    return f"{verb} INTO {table} VALUES {marks}", _plain(vendor, [v for row in rows for v in row.values()])


def _plain(vendor, values):
    return [each.hex if vendor == "sqlite" and isinstance(each, UUID) else each for each in values]


def _upsert(chance, vendor, rows, table):
    some, name = rows.new_or_old_rows(table), chance.choice(list(TABLES[table])[1:])
    if vendor != "postgresql" and chance.random() < 0.4:
        return insert(vendor, table, some, "REPLACE")
    sql, values = insert(vendor, table, some)
    if vendor == "mysql":
        return f"{sql} ON DUPLICATE KEY UPDATE {name} = VALUES({name})", values
    target = ", ".join(chance.choice([[primary_key(table)], UNIQUE.get(table, [primary_key(table)])]))
    return f"{sql} ON CONFLICT ({target}) DO UPDATE SET {name} = excluded.{name}", values


def raw_write(chance, vendor, rows, table):
    """Returns the SQL and its parameters."""
    luck = chance.random()
    if luck < 0.15:
        return insert(vendor, table, rows.new_rows(table))
    if luck < 0.35:
        return _upsert(chance, vendor, rows, table)
    (name, value), (column, wanted) = rows.change(table), rows.filter(table)
    change, where = f"{name} = %s", f"WHERE {column} = %s"
    values = _plain(vendor, [value, wanted])
    if luck < 0.5:
        return f"DELETE FROM {table} {where}", values[1:]
    forms = [(f"UPDATE {table} SET {change} {where}", values)] * 6
    forms.append((f"UPDATE {table} SET score = 5 - score", []))
    for child, reference, parent in REFERENCES:
        if child == table:
            link = f"p.{primary_key(parent)} = {table}.{reference} AND p.score > 2"
            if vendor == "mysql":
                sql = f"UPDATE {table} JOIN {parent} p ON {link} SET {table}.score = 1, p.score = 2"
            else:
                sql = f"UPDATE {table} SET score = p.score FROM {parent} p WHERE {link}"
            forms += [(sql, [])] * (child != parent)  # Then the result would depend on the order of the rows.
    if vendor == "postgresql":
        forms.append((f"WITH w AS (UPDATE {table} SET {change} {where} RETURNING 1) SELECT * FROM w", values))
    if vendor == "sqlite":
        forms.append((f"UPDATE OR REPLACE {table} SET {change} {where}", values))
    return chance.choice(forms)
