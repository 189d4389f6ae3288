"""The tuned CPU kernels. A first reader can skip them: each equals a plain operation in `ops`."""
