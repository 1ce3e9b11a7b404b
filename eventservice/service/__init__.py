"""The core made safe for many threads, behind a boundary that only values cross: see api.py and values.py.

One lock guards all of the core; under the GIL, finer ones would gain nothing. It is never held while the
store is written, a client is called or a call sleeps.
"""
