"""Load the compiled loops, record how a call runs them, and replay that on one thread or several."""
