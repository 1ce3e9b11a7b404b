"""Carries payloads of any type unaltered, without omniORBpy's own any decoder. See opaque.py for how.

Everything here needs an initialised ORB. What cannot be carried raises IMP_LIMIT or MARSHAL with our own
minor code, usually while the ORB decodes the call and so before any servant runs.
"""

from eventservice.orb.process import ORB_OPTIONS, start_orb
from eventservice.wire.budget import counting_parts
from eventservice.wire.contents import value_of
from eventservice.wire.editing import Editable
from eventservice.wire.ior import prefer_utf8
from eventservice.wire.opaque import OpaqueAny, kind_of, make_any
from eventservice.wire.operations import operation_of, patch_skeleton
from eventservice.wire.payload import (
    Unreadable,
    forget_old,
    inspect,
    is_structured,
    pack_any,
    pack_structured,
    remember,
    repository_id,
    to_any,
    to_structured,
)
from eventservice.wire.python_data import from_python, plain, to_python
from eventservice.wire.refusal import log_orb_refusals

__all__ = [
    "ORB_OPTIONS",
    "Editable",
    "OpaqueAny",
    "Unreadable",
    "counting_parts",
    "forget_old",
    "from_python",
    "inspect",
    "is_structured",
    "kind_of",
    "log_orb_refusals",
    "make_any",
    "operation_of",
    "pack_any",
    "pack_structured",
    "patch_skeleton",
    "plain",
    "prefer_utf8",
    "remember",
    "repository_id",
    "start_orb",
    "to_any",
    "to_python",
    "to_structured",
    "value_of",
]
