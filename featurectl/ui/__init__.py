"""The read-only page, and the reports that `--html` saves."""
