"""Kernels for the states that are tables. They take the options of a table as data, so each is compiled only once."""
