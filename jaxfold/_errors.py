"""The exception and the warning that users can catch."""


class UnsupportedError(NotImplementedError):
    """No kernel can be generated for a valid call made with `implementation="kernel"`."""


class FallbackWarning(UserWarning):
    """A call runs as plain XLA operations because no kernel can be generated for it."""


UnsupportedError.__module__ = FallbackWarning.__module__ = "jaxfold"
