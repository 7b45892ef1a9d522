"""`from files`: the new files of a folder or a pattern, on a disk or in a bucket. Start at `origin.py`."""
