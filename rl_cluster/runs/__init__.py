"""The run folder, and the loop that writes it."""
