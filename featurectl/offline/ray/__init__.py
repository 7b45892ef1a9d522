"""The join and batch tiles on Ray. Ray is an extra, so it is imported only once a `session` has found it."""
