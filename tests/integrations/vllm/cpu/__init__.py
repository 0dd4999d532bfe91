"""A platform on which vLLM's wheel for CUDA runs on a CPU.

It is vLLM's own CPU platform, less the compiled library that the wheel lacks. Triton's interpreter
runs the kernels. So the scheduler, the model runner and the models are those that a GPU gets.
"""


def platform():
    return f"{__name__}.platform.Platform"
