"""What a Python program uses: `Server` and `Engine`."""
