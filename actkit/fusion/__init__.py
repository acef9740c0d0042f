"""`actkit.fuse`: run a function as it is, but put off its steps on large arrays, and then do them in one pass.

    y = np.asarray(x, np.float32) / 255      two steps are recorded, and y is a deferred array
    y -= mean                                a third
    return cv2.resize(y, size)               OpenCV needs the data, so one pass computes y first

The function runs on every call, so nothing about it is assumed or frozen. The modules, from the top down:

    decorator, running              the object that users call; one call of it
    hooks                           what happens at each call, operator and other use of a value
    callees, trials                 which Python functions are called with hooks
    source, rewriting               compile a function again, with the hooks in it
    effects, attributes, inert      what code that is not fused may touch
    table                           which of NumPy's functions are recorded, by these five:
    elementwise, reductions, indexing, assembly, kernels
    quick                           the usual element-wise step, with less Python
    recording, operations           what all steps share; their graphs, in NumPy's types
    deferred                        deferred arrays and pending writes, and when each must be computed
    passes, values, forms           run recorded steps; those steps; what is known of an operand
"""
