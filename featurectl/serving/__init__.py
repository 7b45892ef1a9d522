"""Serves lookups and pushes over gRPC and HTTP. The client is here too, and imports none of the rest."""
