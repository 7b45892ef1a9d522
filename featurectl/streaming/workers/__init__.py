"""The roles of `featurectl worker`."""
