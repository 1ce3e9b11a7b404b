from dataclasses import fields

from eventservice.core.records import SessionRecord


def test_every_field_of_a_session_survives_its_row():
    values = {
        each.name: number if each.type is int else f'顧客 "%d" \\ {number}'
        for number, each in enumerate(fields(SessionRecord), 2)
    }
    record = SessionRecord(**values | {"decided": [[1, 2, 3], [4, 5, 6]]})
    assert SessionRecord.decode(record.encode()) == record
