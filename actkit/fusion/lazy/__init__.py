"""Deferred arrays and the operations recorded on them."""
