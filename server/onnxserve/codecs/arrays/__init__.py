"""A Python program's own arrays and lists, for `Engine.predict`."""
