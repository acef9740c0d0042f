"""The intermediate representation: element types, operations, nodes and programs."""
