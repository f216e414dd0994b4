"""Classes to use as arguments and values."""

import enum
from dataclasses import InitVar, dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import pydantic

T = TypeVar("T")


class Colour(enum.Enum):
    RED = 1
    GREEN = (2, "not plain")


class Level(enum.IntEnum):
    LOW = 1


class Word(enum.StrEnum):
    BOB = "Bob"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Pair(NamedTuple):
    left: object
    right: object


@dataclass
class Box:
    content: object


@dataclass
class Crate:
    content: object


@dataclass(frozen=True)
class Frozen:
    content: object


@dataclass(frozen=True, slots=True)
class Slotted:
    content: object
    number: int = 0


@dataclass
class Derived:
    number: int
    factor: InitVar[int] = 2
    scaled: int = field(init=False)

    def __post_init__(self, factor):
        self.scaled = self.number * factor
        self.remembered = factor

    @cached_property
    def digits(self):
        return list(str(self.number))


class Model(pydantic.BaseModel, extra="allow"):
    content: object = None
    created: datetime | None = None
    _notes: list = pydantic.PrivateAttr(default_factory=list)


class Doubling(pydantic.BaseModel, frozen=True):
    number: int = pydantic.Field(alias="n")

    @pydantic.field_validator("number")
    @classmethod
    def double(cls, number):
        return 2 * number


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


Numbers = pydantic.RootModel[list[int]]


@dataclass
class Holder(Generic[T]):
    content: T


class Session:
    """Neither a key nor a value."""
