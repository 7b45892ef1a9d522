"""The point-in-time join and batch tiles, on this machine or on Ray.

- A training set starts in `training`. It reads the `spines`, and runs the `join` over sorted `buckets` of events.
- A keyed source's `versions` meet by their rows before they go into the buckets. Both steps use `dealing`.
- `tiles` makes a view's tiles from the same buckets, for the online rows.
- `ray` does both on a cluster.
"""
