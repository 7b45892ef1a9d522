"""The projects that `featurectl init` and `featurectl demo` write."""
