"""Models that are Python code. All but `stand_in` runs in the model's own processes."""
