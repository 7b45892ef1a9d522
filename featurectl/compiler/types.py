"""The types of the language."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Type:
    kind: str
    size: int = 0

    def __str__(self) -> str:
        return f"vector({self.size})" if self.kind == "vector" else self.kind

    @property
    def is_blob(self) -> bool:
        """Whether a value is too long for a 64-bit slot, which then holds a reference to its bytes."""
        return self.kind in ("string", "vector")


BOOL = Type("bool")
INT = Type("int")
FLOAT = Type("float")
STRING = Type("string")
TIMESTAMP = Type("timestamp")
NULL = Type("null")
"""The type of a bare `null`, until its place gives it another."""

SCALARS = {type_.kind: type_ for type_ in (BOOL, INT, FLOAT, STRING, TIMESTAMP)}
MAX_VECTOR_SIZE = 65_536
INT_MIN, INT_MAX = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class Family:
    """A set of types that one parameter accepts."""

    description: str
    kinds: tuple[str, ...]

    def __contains__(self, type_: Type) -> bool:
        return type_.kind in self.kinds

    def __str__(self) -> str:
        return self.description


NUMBER = Family("a number", ("int", "float"))
SCALAR = Family("a number, string, timestamp or bool", tuple(SCALARS))
VECTOR = Family("a vector", ("vector",))
ANY = Family("any value", (*SCALARS, "vector"))
KEY = Family("a string, int, timestamp or bool", ("string", "int", "timestamp", "bool"))
