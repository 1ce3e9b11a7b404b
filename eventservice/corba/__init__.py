"""The service as CORBA clients see it: thin servants over the service, and the calls that it makes back."""

import eventservice.stubs  # noqa: F401  (makes the OMG modules importable)
