"""The error type and exit statuses of the commands."""

EXIT_NOT_FOUND = 1
EXIT_ERROR = 2


class CommandError(Exception):
    """Ends a command with exit code `status`, printing `message` to standard error without a traceback."""

    def __init__(self, message: str, status: int = EXIT_ERROR) -> None:
        super().__init__(message)
        self.status = status
