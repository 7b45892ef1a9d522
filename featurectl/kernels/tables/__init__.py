"""Kernels for the states that are tables: lists, maps, sketches and sums of vectors.

`compiler.aggregates.contract.Table` defines a table. `entries` turns events into entries, `merging` puts entries into
tables, and `results` turns tables into values. `sweep` does all three for the join, `runs` for a join of
versions, and `stored` for online rows.

The kernels take a table's options as data, so each is compiled only once for all the aggregates.
"""
