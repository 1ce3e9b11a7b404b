"""The Notification Service's default constraint language; docs/reference/filters.md is its reference.

`parser` reads an expression by `grammar.lark` and has `closures` build one function for each
operator. At run time those functions fetch values from a `Subject` along `paths`, and combine
them by the rules in `operators`. A failure is the value UNDEFINED, which every operator passes on.
"""

from eventservice.filters.constraint import GRAMMARS, compile_constraint
from eventservice.filters.limits import InvalidConstraint
from eventservice.filters.subject import Subject

__all__ = ["GRAMMARS", "InvalidConstraint", "Subject", "compile_constraint"]
