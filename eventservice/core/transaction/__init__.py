"""Transactions, from open to written."""
