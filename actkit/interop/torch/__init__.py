"""torch's tensors, autograd, compiler and exporters. Nothing here is imported before the program has imported torch.

backend             chooses how a call on tensors runs; the registry imports it for the first tensor
plain_tensors       whether torch is watching the operations on a tensor
cpu, cuda           the compiled backends, on a tensor's own memory; they share `arrays`
lowering            a formula in torch's own functions
autograd            a call as one node of autograd's graph
subclasses          a call as one function for a subclass's `__torch_function__`
compile, guards     what Dynamo reads in place of a kernel, and its guards on captured state
graphs              the custom operator that runs compiled loops in a graph of `torch.compile`
tracing, spellings  calls with symbolic lengths, and calls that are exported to ONNX
internals           all of torch's private names, but for the few in support/dynamo.py
"""
