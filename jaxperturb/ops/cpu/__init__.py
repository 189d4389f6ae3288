"""The tuned CPU kernels. A first reader can skip them, since each equals a plain operation.

XLA's gradients of convolutions and pools are slow on a CPU, and its fusion often hurts. So most
kernels here have a custom VJP, and call `fusion.materialize` to say which values are stored.
"Tap" and "phase" are defined in `jaxperturb.ops.windows`.
"""
