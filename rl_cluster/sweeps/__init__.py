"""Sweeps without Ray: what to try, what is done, what comes next, and which is best."""
