"""Names, types and the frozen Plan. Nothing here does I/O or imports an engine."""
