"""Spawns, watches and drains workers, and tells them which models are wanted."""
