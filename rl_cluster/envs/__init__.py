"""Loading, checking and batching environments."""
