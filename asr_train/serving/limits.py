"""What a server refuses, and how it says so. This module imports no framework, so the command line can show it."""

from dataclasses import dataclass
from typing import Any

from asr_train.core.errors import UserError

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


@dataclass(frozen=True)
class Limits:
    max_megabytes: float = 200
    max_minutes: float = 180
    max_requests: int = 64
    max_streams: int = 8


class Refusal(UserError):
    """A request's fault, with its HTTP status and the field that is to blame."""

    def __init__(self, message: str, field: str | None = None, http_status: int = 400) -> None:
        super().__init__(message)
        self.field = field
        self.http_status = http_status

    @classmethod
    def of(cls, error: UserError) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        return cls(str(error))

    def as_json(self) -> dict[str, Any]:
        kind = _KINDS.get(self.http_status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": None}}
