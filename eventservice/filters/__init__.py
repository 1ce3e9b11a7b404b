"""The Notification Service's default constraint language; docs/reference/filters.md is its reference.

`parser` reads an expression by `grammar.lark` and has `closures` build one function for each
operator. At run time those functions fetch values from a `FilterInput` along `paths`, and combine
them by the rules in `operators`. A failure is the value UNDEFINED, which every operator passes on.
"""

from eventservice.filters.constraint import GRAMMARS, compile_constraint, compile_path
from eventservice.filters.limits import InvalidConstraint
from eventservice.filters.paths import FilterInput, StructuredInput

__all__ = [
    "GRAMMARS",
    "FilterInput",
    "InvalidConstraint",
    "StructuredInput",
    "compile_constraint",
    "compile_path",
]
