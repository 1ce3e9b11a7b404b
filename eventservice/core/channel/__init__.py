"""A channel: what it admits, where events go, and what a commit does to its log and queues."""
