"""Buckets, collectives and transports, and what differs between backends."""
