"""Protobuf descriptors, kept out of the default pool that other packages use."""
