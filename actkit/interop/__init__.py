"""Other libraries' arrays and transformations. Nothing here is imported until such an array is seen."""
