"""Mistakes that a user can put right. Each message names the cause and the remedy."""


class InputError(ValueError):
    """A file, folder or option that cannot be used as it is."""

    status = 422
    """For HTTP."""


class UnsupportedFormat(InputError):
    """A file of a kind that hopmix does not read."""

    status = 415


class TooLarge(InputError):
    """A file past a limit on bytes or pixels."""

    status = 413


class TooManyPixels(TooLarge):
    def __init__(self, width: int, height: int, limit: int) -> None:
        super().__init__(
            f"the image is {width}×{height}, over the limit of {limit / 1e6:g} megapixels: "
            "shrink it first"
        )
        self.arguments = width, height, limit

    def __reduce__(self) -> tuple[type, tuple[int, ...]]:
        return type(self), self.arguments  # so that it can come back from a child process
