"""The errors that `convert` raises."""


class ConversionError(ValueError):
    """The module cannot become a Classifier. The message says why.

    Args:
        *args: The message, as for any exception.

    Example:
        >>> import torch
        >>> import torch_bridge as tb
        >>> try:
        ...     tb.convert(torch.nn.Conv2d(3, 4, 3), (8, 8, 3))
        ... except tb.ConversionError as error:
        ...     print(str(error).partition(";")[0])
        The module returns shape (1, 4, 6, 6) for one image
    """


class UnsupportedOperatorError(ConversionError):
    """The module calls a PyTorch operator, or a form of one, that has no translation to JAX.

    The message names the operator and the submodule that calls it. `register_lowering` adds a
    translation.

    Args:
        *args: The message, as for any exception.

    Example:
        >>> import torch
        >>> import torch_bridge as tb
        >>> class Bessel(torch.nn.Module):
        ...     def forward(self, x):
        ...         return torch.i0(x.flatten(1))
        >>> try:
        ...     tb.convert(torch.nn.Sequential(Bessel()), (8, 8, 3))
        ... except tb.UnsupportedOperatorError as error:
        ...     print(str(error).partition(" in module")[0])
        The operator aten.i0.default
    """
