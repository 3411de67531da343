"""The worker, the parameter server and their exchange, without Ray."""
