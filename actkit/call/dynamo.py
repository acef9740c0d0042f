"""Keep `torch.compile` out of a call. It would rewrite the NumPy calls that hand addresses to compiled code."""

import sys
from contextlib import suppress
from typing import Any


def hide(function: Any) -> bool:
    """Once torch is loaded, make `function` a break in its graphs. True if this is the call that did so.

    `torch.compiler.disable` does the same, but takes a second to import and slows every call.
    """
    frames = sys.modules.get("torch._C._dynamo.eval_frame")
    if frames is None or hasattr(function, "_torchdynamo_disable"):
        return False
    function._torchdynamo_disable = True
    with suppress(AttributeError):  # a version of torch with other private names
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return True
