"""From a PyTorch module to a Classifier. Start reading at `convert.py`.

1. `self_check.py` runs the module on two images, and records what it does.
2. `export.py` traces the module with `torch.export`.
3. `lowering/` translates each traced operator into nodes of a jaxperturb graph.
4. `self_check.py` checks that the trace does what the module did, forward and backward.

`torch.export` drops a custom `backward`, and cannot follow control flow on tensors.
`custom_gradients.py` keeps the first, and `constant_reads.py` follows the second where it does not
depend on the image.
"""
