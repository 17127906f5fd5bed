"""The page at `/ui`. Its files are in `static`, and are served as they are."""
