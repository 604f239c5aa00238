"""The parts of `check_gpu.py`. `plan.py` lists the rows, and names the function that measures each."""
