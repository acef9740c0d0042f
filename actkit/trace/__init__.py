"""The front end: run a formula on tracers in place of its arguments, and record its operations as IR.

A formula is traced once for each class of array, so that type tests and methods can answer as the argument would.
Conversions and roundings become nodes too, which leaves a backend only to load, compute and store. A trace looks at a
number's class, range or value only if it must, and then has a specialization guard on that fact.

trace, context          one run of a formula, and its state
tracer                  the class of the values that a formula sees; `complex_arrays` has that of complex arguments
namespace, reductions   the functions that work on them; `indexing` and `axes` add masks and new axes
promotion, integers     the type that each operation is computed in, and exact integer arithmetic
array_classes, dtypes   what methods mean in each library, and the `dtype` that a formula sees
type_tests, frames      the tests of an argument's class, and the reading of running code that finds them
display                 a value's text, which a formula may show but not branch on
errors                  errors and warnings that point at a line of the formula
captured/               what a formula reads besides its arguments
"""
