"""Loaded first by each program that `processes.python` starts, and by those that it starts.

PyTorch's gloo threads outlive `destroy_process_group`, and take the GIL to free the tensors of the
last collective. One that gets it only once the interpreter is ending aborts the process. So the
last thing that such a program does is to let go of the GIL for a while.
"""

import atexit
import sys
import time


@atexit.register
def let_gloo_finish():
    if "torch.distributed" in sys.modules:
        time.sleep(0.5)
