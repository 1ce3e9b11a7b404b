"""Every row of the benchmark, in the order of the tables.

To add rows, write a module with a `ROWS` list and name it here.
"""

from bench.rows import (
    backlog,
    commands,
    databases,
    filters,
    history,
    idle,
    journal,
    large_jobs,
    limits,
    ordering,
    payloads,
    postgres,
    python_data,
    slow_disk,
    soak,
    streams,
    subscribers,
    transfers,
)

ROWS = [
    row
    for module in (
        streams,
        transfers,
        payloads,
        python_data,
        databases,
        limits,
        subscribers,
        filters,
        backlog,
        large_jobs,
        history,
        ordering,
        journal,
        slow_disk,
        idle,
        postgres,
        commands,
        soak,
    )
    for row in module.ROWS
]
