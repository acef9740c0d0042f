"""What every layer may use: locks, thread limits, and which library an array belongs to."""
