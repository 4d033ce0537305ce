"""The range table format, and the INT8 graph that each target gets from a table."""
