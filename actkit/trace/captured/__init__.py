"""What a formula reads besides its arguments, and the guards that keep a trace from going stale.

Before a user's formula is traced, an abstract interpreter finds the globals, closure variables and attributes that it
and its callees can read. If guards can check them all, the formula is *closed*: each call checks the guards, and traces
again if one fails. Otherwise it is *open*, and is traced on every call, though equal graphs share their compiled code.

bytecode   the abstract interpreter: control flow, variables and the stack
objects    the guards for reading an attribute of an object, and for an object that escapes
reads      the meaning of operators and calls, and the analysis as a whole
trusted    the values that cannot change, and the library functions that are pure
guards     what a guard is, and how a call checks them
values     how captured numbers and arrays enter the graph
"""
