"""Fills the cache with all that submitting a Flink job takes, so that a container needs no Maven and no network."""

from featurectl.devstack import toolchain
from featurectl.streaming.flink import java

toolchain.compiled_jar(java.SOURCES, toolchain.flink(print))
