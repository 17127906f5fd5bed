"""Follows the batch axis through a graph, to show that no operator lets rows mix."""
