"""The rl-cluster command."""
