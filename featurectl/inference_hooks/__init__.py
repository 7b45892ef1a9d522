"""Models on fresh features: their inputs, their schedulers and their workers. Only `pytorch/` imports torch."""
