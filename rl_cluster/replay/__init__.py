"""Experience that is kept and learned from again: the replay buffer, and what fills it."""
