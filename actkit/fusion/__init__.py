"""`actkit.fuse`: run a function as it is, but defer its ops on large arrays, and then run them as one pass.

    y = np.asarray(x, np.float32) / 255      two ops are recorded, and y is a deferred array
    y -= mean                                a third
    return cv2.resize(y, size)               OpenCV needs the data, so one pass materializes y first

This is a second front end to the IR and backends of kernels. The function runs on every call, unless guards show that
it would only repeat one pass. Each of the three folders imports only those after it in this list.

    decorator, running       the object that users call; one call of it, and `explain`
    replay                   a call that is one pass, without running the function
    capture/
        hooks                what happens at each call, operator and other use of a value
        callees              which Python functions are called with hooks
        sites                which of their statements run with them
        attributes, effects  what needs no array's data; what must be flushed before a call that is not fused
        source, statements, expressions      compile a function again, with the hooks in it
    numpy_ops/
        table                which handler records each function, from one of these five:
        elementwise, reductions, indexing, assembly, kernels
        fast_path            records an operator or ufunc that has been seen before, with little Python
        templates            op templates and their cache, with the types and orders that the library itself gives
        graphs, operands     NumPy's arithmetic in the IR; which arguments are large, constant or free of side effects
    lazy/
        recording            reads an op's operands, and gives its result to a new or an existing array
        deferred             deferred arrays and pending writes, and when each must be materialized
        choices, loops       whose last bits a function has; the wrappers in NumPy that hold all code to that
        greenlets            puts a call's state aside while its greenlet is suspended
        inexact, profile     leave a recorded function to the library; what a call has done
        passes, values       launch recorded ops as one program; the graph of those ops
        metadata             an array's library, dtype, rank and class of layout
"""
