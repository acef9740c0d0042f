"""actkit beside its peers, in one run. See `python -m benchmarks --help`."""
