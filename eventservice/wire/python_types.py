"""TypeCodes for Python data that no basic CORBA type holds. docs/reference/payloads.md has their IDL."""

from omniORB import CORBA, tcInternal

import eventservice.stubs  # noqa: F401
from eventservice.wire.typecode import Kind, Type

import CosNotification

DICTIONARY_ID = "IDL:ES/Dictionary:1.0"
PAIR_ID = "IDL:ES/Pair:1.0"
PAIRS_ID = "IDL:ES/Pairs:1.0"
INTEGER_ID = "IDL:ES/BigInteger:1.0"
TEXT_ID = "IDL:ES/Text:1.0"


def _alias(repository_id: str, content: CORBA.TypeCode) -> CORBA.TypeCode:
    name = repository_id.removeprefix("IDL:ES/").removesuffix(":1.0")
    return tcInternal.createAliasTC(repository_id, name, content)


def _sequence(element: CORBA.TypeCode) -> CORBA.TypeCode:
    return tcInternal.createSequenceTC(0, element)


def _struct(repository_id: str, name: str, *members: object) -> CORBA.TypeCode:
    return tcInternal.createTypeCode((Kind.STRUCT.value, tuple, repository_id, name, *members))


OCTETS = _sequence(CORBA.TC_octet)
LIST = _sequence(CORBA.TC_any)
# Equivalent to CosNotification::PropertySeq, so a C++ client can extract it as one; shorter without aliases.
_PROPERTY_ID = CosNotification.Property._NP_RepositoryId
DICTIONARY = _alias(
    DICTIONARY_ID,
    _sequence(_struct(_PROPERTY_ID, "Property", "name", CORBA.TC_string._d, "value", CORBA.TC_any._d)),
)
PAIRS = _alias(
    PAIRS_ID, _sequence(_struct(PAIR_ID, "Pair", "key", CORBA.TC_any._d, "value", CORBA.TC_any._d))
)
INTEGER = _alias(INTEGER_ID, OCTETS)
TEXT = _alias(TEXT_ID, OCTETS)


def is_ours(declared: Type) -> bool:
    """Whether this is a Dictionary, BigInteger or Text in shape as well as in name."""
    if declared.kind is not Kind.ALIAS or declared.content.kind is not Kind.SEQUENCE:
        return False
    element = declared.content.content.unaliased()
    if declared.repository_id == DICTIONARY_ID:
        kinds = [member.unaliased().kind for member in element.members]
        return element.kind is Kind.STRUCT and kinds == [Kind.STRING, Kind.ANY]
    return declared.repository_id in (INTEGER_ID, TEXT_ID) and element.kind is Kind.OCTET
