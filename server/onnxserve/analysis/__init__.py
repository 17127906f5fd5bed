"""Reads a graph without running it."""
