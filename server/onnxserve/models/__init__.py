"""What is loaded: load, warm up, lease, swap."""
