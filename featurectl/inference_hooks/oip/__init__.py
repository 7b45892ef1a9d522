"""The Open Inference Protocol of KServe and Triton, which featurectl both serves and calls."""
