"""Listeners, limits and the mapping from errors to statuses. They know no dialect."""
