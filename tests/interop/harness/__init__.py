"""Starts the gateway and outside programs on loopback, for the interop tests and the benchmark."""
