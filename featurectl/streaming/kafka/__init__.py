"""Talks to Kafka. It knows nothing of what the messages mean."""
