"""What conversion raises."""


class ConversionError(ValueError):
    """The module cannot become a Classifier. The message says why."""


class UnsupportedOperatorError(ConversionError):
    """The module calls an operator, or a form of one, that has no lowering."""
