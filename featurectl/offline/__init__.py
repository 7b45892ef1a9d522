"""File readers, the gate, the Iceberg log, the point-in-time join and batch tiles."""
