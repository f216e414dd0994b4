"""The contract for notices: the reports that processes post for operators."""


class NoticeBoard:
    """Keeps each process's latest notice. Optional: without it, operators see no reports."""

    async def post(self, board: bytes, process: bytes, notice: bytes, ttl: float, most: int) -> None:
        """Replace a process's notice.

        Args:
            board: The name of the board. Each kind of report has its own.
            process: The id of the process.
            notice: The new notice.
            ttl: For how many seconds to keep the notice.
            most: How many notices the board holds. Beyond that, the oldest are removed.
        """

    async def notices(self, board: bytes) -> list[bytes]:
        """Return the notices on a board, in any order."""
        return []
