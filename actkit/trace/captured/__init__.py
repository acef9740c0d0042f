"""What a formula reads besides its arguments, and the guards that keep a trace from going stale."""
