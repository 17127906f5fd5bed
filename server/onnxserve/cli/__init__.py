"""Turns flags and environment into frozen settings; one file per subcommand."""
