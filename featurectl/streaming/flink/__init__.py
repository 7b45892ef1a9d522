"""Compiles a view to a standalone PyFlink program. All of its work is SQL, so no Python runs for each record."""
