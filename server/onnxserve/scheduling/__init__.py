"""Decides when, and on which session, a request runs."""
