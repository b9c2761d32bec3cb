"""The error that the command line shows as one message, without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the file or flag, the cause and the remedy."""
