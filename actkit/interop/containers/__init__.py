"""An adapter for each library of containers. call/adapters.py defines what they are, and tables.py is shared."""
