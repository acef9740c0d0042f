"""Print a lowered program as a loop in LLVM IR, with explicit vectors."""
