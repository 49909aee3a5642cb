"""Reads and writes one inline policy on IAM roles. Its methods block, and raise IamError."""

import threading
import time
from typing import Any

from wake_collector.errors import WakeError
from wake_collector.redaction.redactor import redact_text
from wake_gateway.brake.aws.denials import MAX_POLICY_CHARACTERS, document_of
from wake_gateway.config.identity import NEEDS_BOTO3

CONNECT_SECONDS, READ_SECONDS = 3, 5
FRESH_CLIENT_SECONDS = 10
"""After a failure, an older client is replaced, since someone may have rotated the keys."""
CONNECTIONS = 8
MAX_ERROR_LENGTH = 400


class IamError(WakeError):
    """IAM refused, or could not be reached. `code` is IAM's name for the error, if it gave one."""

    def __init__(self, text: str, code: str = "") -> None:
        super().__init__(" ".join(redact_text(text).split())[:MAX_ERROR_LENGTH])
        self.code = code

    @property
    def is_missing(self) -> bool:
        return self.code == "NoSuchEntity"

    @property
    def is_too_large(self) -> bool:
        return self.code == "LimitExceeded"


class Iam:
    """IAM, with the credentials and the endpoint that the AWS CLI would use. Roles are given as ARNs."""

    def __init__(self, proxy: str | None) -> None:
        self._proxies = {"https": proxy} if proxy else {}
        self._client: Any = None
        self._made_at = 0.0
        self._making = threading.Lock()

    def read(self, role: str, policy: str) -> list[Any]:
        """The policy's statements, or none. Call it before a write."""
        # IAM takes only a role's name, and would act on a namesake in the account that the credentials are for.
        found = self._call("get_role", role)["Role"]["Arn"]
        if found.split(":")[:5] != role.split(":")[:5]:
            raise IamError(f"the gateway's AWS credentials are for another account, where that name is {found}")
        try:
            document = self._call("get_role_policy", role, PolicyName=policy)["PolicyDocument"]
        except IamError as error:
            if error.is_missing:
                return []
            raise
        statements = document["Statement"]
        return statements if isinstance(statements, list) else [statements]

    def write(self, role: str, policy: str, statements: list[Any]) -> None:
        """With no statements, it deletes the policy."""
        if len(document := document_of(statements)) > MAX_POLICY_CHARACTERS:
            raise IamError(f"the policy would be longer than {MAX_POLICY_CHARACTERS:,} characters", "LimitExceeded")
        try:
            if statements:
                self._call("put_role_policy", role, PolicyName=policy, PolicyDocument=document)
            else:
                self._call("delete_role_policy", role, PolicyName=policy)
        except IamError as error:
            if statements or not error.is_missing:
                raise

    def policies(self, role: str) -> list[str]:
        """The names of its inline policies. A role has room for far fewer than one page holds."""
        return list(self._call("list_role_policies", role, MaxItems=1000)["PolicyNames"])

    def _call(self, action: str, role: str, **parameters: object) -> Any:
        try:
            return getattr(self._connected(), action)(RoleName=role.rpartition("/")[2], **parameters)
        except ImportError:
            raise IamError(NEEDS_BOTO3) from None
        except Exception as error:
            code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code", "")
            if code != "NoSuchEntity" and time.monotonic() > self._made_at + FRESH_CLIENT_SECONDS:
                self._client = None
            raise IamError(str(error), code) from None

    def _connected(self) -> Any:
        with self._making:
            if (client := self._client) is None:
                import boto3
                from botocore.config import Config

                # Wake retries for itself, with whatever the halts call for by then.
                settings = Config(
                    connect_timeout=CONNECT_SECONDS,
                    read_timeout=READ_SECONDS,
                    retries={"total_max_attempts": 1},
                    max_pool_connections=CONNECTIONS,
                    proxies=self._proxies,
                )
                client = self._client = boto3.Session().client("iam", config=settings)
                self._made_at = time.monotonic()
            return client
