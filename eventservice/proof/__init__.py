"""`esprove`: checks exactly-once delivery on a throw-away system while its processes are killed.

system, pair   the system under test: one service, or two nodes in PostgreSQL
plan           which faults to inject, and when
designs        the worker, in one safe design and three unsafe ones
tally, table   the count, made from the events and rows alone
trial          one run, for any System and any list of Faults
keeper         the same single service, kept for eventservice.testing
"""
