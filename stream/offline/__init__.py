"""Searching archived strain."""
