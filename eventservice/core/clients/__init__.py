"""Proxies and sessions: who is attached, and whether they are still there."""
