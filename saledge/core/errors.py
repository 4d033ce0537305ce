"""The errors that a user can cause. Each message is one line that says what to do instead."""


class SaledgeError(Exception):
    """Any failure caused by the input, the options or the installation."""


class InputError(SaledgeError):
    """A frame, file, directory or option cannot be used."""


class ModelError(SaledgeError):
    """A model file, checkpoint, engine or range table cannot be used."""


class BackendError(SaledgeError):
    """A back end is not installed, cannot run here, or gave an incorrect result."""


class OutputError(SaledgeError):
    """A result could not be written."""
