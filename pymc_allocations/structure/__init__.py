"""Read a model: its supports, the sites that each term touches, and its parameters."""
