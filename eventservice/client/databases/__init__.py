"""A worker's databases, which commit together with its events.

`choice` picks the protocol: `last_resource` for one database, or `two_phase`. Both build on `participant`,
which connects, fences and tells an outage from a failure, and on `recovery`. `postgres`, `mariadb` and
`sqlite` hold what differs between databases, and `drivers` what differs between drivers.
"""
