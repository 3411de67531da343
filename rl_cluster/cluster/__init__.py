"""The Ray actors, their start-up and their supervision."""
