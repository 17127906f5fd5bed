"""Tables, as CSV or as pandas writes them in JSON. Their rows become plain JSON's `instances`."""
