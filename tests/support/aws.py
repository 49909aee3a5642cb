"""moto's server as IAM and STS, on loopback. No client here can reach AWS, or a metadata address."""

import json
import os
import re
import secrets
import subprocess
from contextlib import contextmanager
from fnmatch import fnmatchcase

import boto3
import httpx
from botocore.config import Config
from botocore.exceptions import ClientError

from tests.support.ports import PATIENCE, free_port, wait_for
from tests.support.stack import BIN, ROOT

PAGE = (ROOT / "docs" / "aws.md").read_text()
ACCOUNT = "123456789012"


def policy(*statements):
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def environment(url, key_id=None, secret=None):
    """All that boto3 reads, for a process that is to use `url`."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_IAM": url,
        "AWS_ENDPOINT_URL_STS": url,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
        "AWS_ACCESS_KEY_ID": key_id or secrets.token_hex(8),
        "AWS_SECRET_ACCESS_KEY": secret or secrets.token_hex(16),
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class Moto:
    """Use it in a `with`. Wake's own user, whom `env` names, has only the permissions that docs/aws.md lists."""

    def __enter__(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        env = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")} | environment(self.url)
        command = [BIN / "moto_server", "-H", "127.0.0.1", "-p", str(port)]
        self._process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            self._session = boto3.Session(secrets.token_hex(8), secrets.token_hex(16), region_name="us-east-1")
            wait_for(self._is_up, "moto")
            self.iam = self.client("iam")
            self.env = environment(self.url, *self._user("wake", self._documented_permissions()))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait(PATIENCE)

    def client(self, service, **keys):
        settings = Config(proxies={}, retries={"total_max_attempts": 1})
        return self._session.client(service, endpoint_url=self.url, config=settings, **keys)

    def role(self):
        """A new role whose sessions may do anything."""
        name, anyone = f"agent-{secrets.token_hex(4)}", {"Principal": {"AWS": "*"}, "Action": "sts:AssumeRole"}
        made = self.iam.create_role(RoleName=name, AssumeRolePolicyDocument=policy({"Effect": "Allow"} | anyone))
        allowed = policy({"Effect": "Allow", "Action": "*", "Resource": "*"})
        self.iam.put_role_policy(RoleName=name, PolicyName="work", PolicyDocument=allowed)
        return made["Role"]["Arn"]

    def policies(self, role):
        """Each inline policy's statements, by its name."""
        name, found = role.rpartition("/")[2], {}
        for each in self.iam.list_role_policies(RoleName=name)["PolicyNames"]:
            try:
                found[each] = self.iam.get_role_policy(RoleName=name, PolicyName=each)["PolicyDocument"]["Statement"]
            except self.iam.exceptions.NoSuchEntityException:
                continue
        return found

    def denies(self, role, session="anyone", source_identity=None):
        return denies([each for held in self.policies(role).values() for each in held], session, source_identity)

    def session(self, role):
        """An IAM client of a new session of the role."""
        keys = self.client("sts").assume_role(RoleArn=role, RoleSessionName="test")["Credentials"]
        names = {"aws_access_key_id": "AccessKeyId", "aws_secret_access_key": "SecretAccessKey"}
        return self.client("iam", aws_session_token=keys["SessionToken"], **{it: keys[names[it]] for it in names})

    @contextmanager
    def evaluating(self):
        """Meanwhile moto checks each request against its caller's policies, and `iam` is refused."""
        self._skip_checks("0")
        try:
            yield
        finally:
            self._skip_checks("inf")

    def _skip_checks(self, count):
        httpx.post(
            f"{self.url}/moto-api/reset-auth", content=count, headers={"content-type": "text/plain"}, trust_env=False
        ).raise_for_status()

    def _documented_permissions(self):
        [statement] = json.loads(re.search(r"(?s)```json\n(.*?)```", PAGE)[1])["Statement"]
        # moto doesn't know which role a request is about.
        return policy(statement | {"Resource": "*"})

    def _user(self, name, document):
        self.iam.create_user(UserName=name)
        self.iam.put_user_policy(UserName=name, PolicyName="own", PolicyDocument=document)
        key = self.iam.create_access_key(UserName=name)["AccessKey"]
        return key["AccessKeyId"], key["SecretAccessKey"]

    def _is_up(self):
        assert self._process.poll() is None, "moto_server ended"
        try:
            return httpx.get(f"{self.url}/moto-api/reset-auth", trust_env=False).status_code
        except httpx.TransportError:
            return False


def works(session):
    try:
        session.list_groups()
    except ClientError as error:
        if error.response["Error"]["Code"] != "AccessDenied":
            raise
        return False
    return True


def denies(statements, session, source_identity=None):
    """IAM's rule for a Deny with StringLike, which moto doesn't evaluate: every key must match one of its patterns."""
    keys = {"aws:userid": f"AROAEXAMPLE:{session}", "aws:SourceIdentity": source_identity}
    return any(
        all(
            keys[key] is not None and any(fnmatchcase(keys[key], pattern) for pattern in patterns)
            for key, patterns in statement.get("Condition", {"StringLike": {}})["StringLike"].items()
        )
        for statement in statements
        if statement["Effect"] == "Deny"
    )
