"""Errors that the command line reports in one line."""


class UserError(Exception):
    """Something that the user can put right, in a file, a flag or the machine's set-up."""
