"""Subscriptions, and the consumers that take their events."""
