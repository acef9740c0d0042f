"""The backends, the protocol that they follow, and the registry that picks one for an array."""
