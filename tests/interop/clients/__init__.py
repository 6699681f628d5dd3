"""The other ends of the wire: programs on the official A2A SDKs, and a client with no SDK."""
