"""The streaming back end: what a view compiles to for Kafka and Flink."""
