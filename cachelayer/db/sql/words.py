"""What SQL text reveals without being parsed. Every answer errs towards more reads and more writes."""

import re
from enum import Enum, auto
from functools import lru_cache

LONGEST_REMEMBERED = 20_000

_FIRST_WORD = re.compile(r"(?:\s+|\(|--[^\n]*|/\*(?!M?!).*?\*/)*+(\w*)", re.S)
_WORD = re.compile(r"[\w$]+")
_CALL = re.compile(r"""(?<![\w$])([\w$]++)["`]?\s*\(|\bcall\s+(?:\S+\.)?["`]?([\w$]+)""")
_WRITES = re.compile(
    r"\b(insert|(?<!for )(?<!key )update|delete|merge|truncate|replace(?!\s*\()|refresh|copy|load)\b"
)
_DYNAMIC = re.compile(r"\b(execute|dblink\w*|query_to_xml\w*|crosstab\w*)\b")
_SEVERAL = re.compile(r";\s*\S")
_COPIES_OUT = re.compile(r"\bto\s+stdout\b")
_PLAIN_WRITES = "insert", "update", "delete", "replace", "merge", "truncate", "refresh", "copy", "load"
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/""", re.S)


class Verb(Enum):
    READ = auto()
    WRITE = auto()
    DEFINE = auto()
    """It changes the schema."""
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    UNDO = auto()
    """A rollback to a savepoint."""
    OTHER = auto()
    """It touches no rows."""


_VERBS = {
    word: verb
    for verb, words in {
        Verb.READ: "select with values table declare fetch",
        Verb.DEFINE: "create alter drop rename import",
        Verb.BEGIN: "begin start",
        Verb.COMMIT: "commit end",
        Verb.ROLLBACK: "rollback abort",
        Verb.OTHER: "set reset show pragma describe desc explain savepoint release lock unlock use attach"
        " detach analyze vacuum reindex optimize cluster checkpoint listen unlisten notify discard close move"
        " deallocate prepare grant revoke comment flush kill",
    }.items()
    for word in words.split()
}
_HARMLESS_DEFINITION = re.compile(r"\s*(create\s+temp(orary)?\s+table|drop\s+temporary|create\s+index)\b")


def verb_of(sql: str) -> Verb:
    return _remembered_verb(sql) if len(sql) <= LONGEST_REMEMBERED else _verb(sql)


def _verb(sql: str) -> Verb:
    text = sql.lower()
    first = first_word(text)
    if has_several_statements(text):
        return Verb.DEFINE if re.search(r"\b(create|alter|drop|rename)\b", text) else Verb.WRITE
    verb = _VERBS.get(first, Verb.WRITE)
    if verb is Verb.READ:
        writes = "into" in text and re.search(r"\binto\b", text) if first == "select" else may_write(text)
        return Verb.WRITE if writes else verb
    if first == "copy" and _COPIES_OUT.search(text) and not may_write(text.replace("copy", "", 1)):
        return Verb.WRITE if re.search(r"\bfrom\s*(stdin\b|program\b|')", text) else Verb.READ
    if verb is Verb.ROLLBACK and re.search(r"\bto\b", text):
        return Verb.UNDO
    if verb is Verb.DEFINE and _HARMLESS_DEFINITION.match(text):
        return Verb.OTHER
    if first == "explain" and "analy" in text and may_write(text):
        return Verb.WRITE
    if re.match(r"\s*(commit\s+prepared|set\s+statement|begin\s+not\s+atomic)\b", text):
        return Verb.WRITE
    return verb


_remembered_verb = lru_cache(2048)(_verb)


def also_reads(sql: str, verb: Verb) -> bool:
    """Whether a statement that is no plain query may still show its caller what is in the tables."""
    text = sql.lower()
    first = first_word(text)
    if has_several_statements(text):
        return True
    if verb is not Verb.WRITE:
        return first == "set" and bool(re.search(r"(?<!@)@[^@].*\(", text, re.S))  # SET @total = (SELECT ...)
    if first not in _PLAIN_WRITES or (first == "copy" and _COPIES_OUT.search(text)):
        return True
    found = words_in(text)
    # Only the rows that a plain insert returns are sure to be the caller's own.
    is_plain_insert = first == "insert" and found.isdisjoint(("conflict", "duplicate", "select"))
    return "returning" in found and not is_plain_insert


def first_word(text: str) -> str:
    found = _FIRST_WORD.match(text)
    return found[1] if found else ""


def has_several_statements(text: str) -> bool:
    if ";" not in text:
        return False
    # Servers differ on whether a backslash escapes a quote, so with one no string is taken for certain.
    return bool(_SEVERAL.search(text if "\\" in text else _QUOTED.sub(" ", text)))


def words_in(text: str) -> set[str]:
    return set(_WORD.findall(text))


def calls_in(text: str) -> set[str]:
    return {function or procedure for function, procedure in _CALL.findall(text)}


def may_write(text: str) -> bool:
    return bool(_WRITES.search(text))


def is_dynamic(text: str) -> bool:
    """Whether it runs SQL that it puts together."""
    return bool(_DYNAMIC.search(text))
