"""torch's tensors, its autograd, and its compilers and exporters."""
