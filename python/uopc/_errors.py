"""The exceptions of the package."""


class Error(RuntimeError):
    """A failure of uopc, with its cause."""


class Unsupported(Error):
    """Something that a function does and a capture cannot say."""
