"""Streaming: the Kafka gate, the Flink jobs, the archiver and the writer."""
