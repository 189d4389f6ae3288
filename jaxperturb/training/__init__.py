"""Training a converted model, or one of the Gabor paper's networks.

`epochs.train` is the loop, around the compiled step in `step.py`. `experiment.py` is what
`jaxperturb train` does with it: load the data, train into a folder, and evaluate the best model.
"""
