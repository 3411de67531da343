"""Networks, action distributions and the normaliser."""
