"""The error for anything that the user can fix."""


class InputError(ValueError):
    """A bad file, folder or setting. The command line prints it as one line, with no traceback."""
