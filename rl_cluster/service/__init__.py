"""The head, the client that submits jobs to it, and the shipping of their files."""
