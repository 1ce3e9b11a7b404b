"""The core made safe for many threads.

One lock guards all of the core; under the GIL, finer ones would gain nothing. Only `api.py` takes it. It is
never held while the store is written, a client is called, a filter runs or a call sleeps.
"""
