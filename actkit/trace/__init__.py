"""The front end: run a formula on stand-ins for its arguments, and record its operations as IR."""
