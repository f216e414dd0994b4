"""One run of sqlglot, with doubt as an answer."""

import logging
import re
from contextvars import ContextVar

import sqlglot
from sqlglot import exp

from cachelayer.db.sql import words

LONGEST_PARSED = 20_000
# MySQL runs what is in such a comment. sqlglot takes `TABLE x` in a query for a column.
_MISLEADING = re.compile(r"/\*M?!|(?:^|\(|\b(?:union|all|except|intersect)\b)\s*table\b", re.I)
_is_parsing = ContextVar("cachelayer_parsing", default=False)

# It warns of what it doesn't understand, which is routine here.
logging.getLogger("sqlglot").addFilter(lambda record: not _is_parsing.get())


def parse(text: str, dialect: str) -> exp.Expr | None:
    if len(text) > LONGEST_PARSED or _MISLEADING.search(text) or words.has_several_statements(text):
        return None
    token = _is_parsing.set(True)
    try:
        return sqlglot.parse_one(text, read=dialect)
    except Exception:  # Whatever it is, the server may still accept the statement.
        return None
    finally:
        _is_parsing.reset(token)
