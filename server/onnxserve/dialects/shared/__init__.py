"""Codec parts that more than one dialect needs."""
