"""Notices, against loopback servers that stand in for their receivers."""

import base64
import hashlib
import hmac
import secrets

import pytest

from tests.support.brakes import Gateway, configure, eventually, tool
from tests.support.ports import free_port
from tests.support.webhooks import Webhook
from wake_gateway.brake.notices import notifier, outbox, receiver
from wake_gateway.brake.state.runtime import Namespace
from wake_gateway.config.file import load_config
from wake_gateway.config.toml import ConfigError

pytestmark = pytest.mark.anyio


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setattr(receiver, "PAUSE_SECONDS", 0.01)
    with Webhook() as hook:
        yield hook


def notify(url, more=""):
    return f'[[notify]]\nurl = "{url}"\n{more}\n'


async def delivered(*gateways):
    notifiers = [each.brake.notices for each in gateways]
    await eventually(lambda: not any(each._routing or any(r.tasks for r in each.receivers) for each in notifiers))


async def test_a_halt_is_told_and_signed(tmp_path, hook):
    key = secrets.token_bytes(24)
    toml = notify(hook.url, f'secret = "whsec_{base64.b64encode(key).decode()}"\non = ["halt"]')
    async with Gateway(configure(tmp_path, toml)) as gateway:
        gateway.brake.notices.send("limit", "daily", "Not asked for.")
        halt = await gateway.halt("support", reason="it loops")

    [got] = hook.got
    assert hook.texts("halt") == [f"on-call halted support ({halt.id}): it loops"]
    signed = f"{got.headers['webhook-id']}.{got.headers['webhook-timestamp']}.".encode() + got.body
    assert base64.b64decode(got.headers["webhook-signature"][3:]) == hmac.new(key, signed, hashlib.sha256).digest()


async def test_slack_and_pagerduty_get_an_agents_text_as_text(tmp_path, hook):
    toml = notify(f"{hook.url}/slack", 'format = "slack"') + notify(f"{hook.url}/pd", 'routing_key = "key"')
    async with Gateway(configure(tmp_path, toml)) as gateway:
        gateway.brake.notices.send("approval", "a", "<!channel> <http://a.test|b>\n\u202e" + "&" * 5000)

    pagerduty, slack = (each.json for each in sorted(hook.got, key=lambda each: each.path))
    [block] = slack["blocks"]
    assert (slack["text"], block["text"]["type"]) == ("Wake: 1 approval notice", "plain_text")
    assert block["text"]["text"].startswith(r"Wake: &lt;!channel&gt; &lt;http://a.test|b&gt;\n\u202e&amp;")
    assert len(block["text"]["text"]) <= 3000
    assert (pagerduty["routing_key"], pagerduty["event_action"]) == ("key", "trigger")
    assert {"summary", "source", "severity"} <= pagerduty["payload"].keys()
    assert len(pagerduty["payload"]["summary"]) <= 1024


async def test_a_flood_is_merged_and_counted_and_hides_no_halt(tmp_path, hook):
    async with Gateway(configure(tmp_path, notify(hook.url))) as gateway:
        for number in range(4000):
            gateway.brake.notices.send("approval", str(number // 2), "A call waits.")
        await gateway.halt("support")

    assert sorted((each.json["type"], each.json["data"]["count"]) for each in hook.got) == [
        ("approval", 2000),
        ("halt", 1),
    ]


async def test_a_failing_receiver_is_retried_and_reported_without_its_url(tmp_path, hook, caplog):
    hook.status, toml = 500, notify(f"{hook.url}/hidden") + notify(f"http://127.0.0.1:{free_port()}/hidden")
    async with Gateway(configure(tmp_path, toml)) as gateway:
        notices = gateway.brake.notices
        assert (await gateway.halt("support")).confirmed
        await eventually(lambda: len(notices.problems()) == 2)
        assert [each.split(": ")[1] for each in notices.problems()] == [
            "it answers 500. Waiting",
            "Connection refused. Waiting",
        ]
        assert await gateway.denial(tool("billing")) is None
        assert not gateway.brake.problems()
        assert "hidden" not in caplog.text + str(notices.problems())

        hook.status = 200
        await eventually(lambda: len(notices.problems()) == 1)
        gateway.brake.reload(configure(tmp_path, notify(f"{hook.url}/hidden")))
        assert not notices.problems()

    assert len(hook.got) > 1
    assert len({each.headers["webhook-id"] for each in hook.got}) == 1


async def test_notices_go_through_the_outbound_proxy(tmp_path, hook):
    target = f"http://127.0.0.1:{free_port()}/hook"
    proxy = hook.url.replace("//", "//me:word@")
    async with Gateway(configure(tmp_path, f'[gateway]\noutbound_proxy = "{proxy}"\n' + notify(target))) as gateway:
        await gateway.halt("support")

    [got] = hook.got
    assert (got.path, got.headers["proxy-authorization"]) == (target, f"Basic {base64.b64encode(b'me:word').decode()}")


async def test_replicas_send_a_notice_once(tmp_path, hook, postgres):
    config = configure(tmp_path, notify(hook.url), postgres.database())
    async with Gateway(config) as one, Gateway(config, create=False) as other:
        for gateway in (one, other):
            gateway.brake.notices.send("limit", "daily support", "support reached daily.")
        await one.halt("support")
        await delivered(one, other)

    assert sorted(each.json["type"] for each in hook.got) == ["halt", "limit"]


async def test_an_undelivered_notice_outlives_its_gateway(tmp_path, hook, url, monkeypatch):
    monkeypatch.setattr(outbox, "ORPHANED_SECONDS", 0)
    hook.status, config = 500, configure(tmp_path, notify(hook.url), url)
    async with Gateway(config) as gateway:
        halt = await gateway.halt("support")
        # It is stored without a clean stop.
        await eventually(lambda: gateway.brake.store.runtime.get(Namespace.CONTINUATIONS, ["notices"]))
    hook.status = 200
    failed = {each.headers["webhook-id"] for each in hook.got}

    async with Gateway(config, create=False) as gateway:
        [got] = await eventually(lambda: [each for each in hook.got if each.headers["webhook-id"] not in failed])
        await eventually(lambda: not gateway.brake.store.runtime.get(Namespace.CONTINUATIONS, ["notices"]))

    assert halt.id in got.json["text"]


async def test_two_tables_with_one_url_each_keep_their_notices_over_a_restart(tmp_path, hook):
    hook.status = 500
    config = configure(tmp_path, notify(hook.url, 'on = ["limit"]') + notify(hook.url, 'on = ["approval"]'))
    async with Gateway(config) as gateway:
        for kind in ("limit", "approval"):
            gateway.brake.notices.send(kind, "subject", "Text.")
        await eventually(lambda: all(each.problem() for each in gateway.brake.notices.receivers))
    hook.status = 200
    failed = {each.headers["webhook-id"] for each in hook.got}

    def resent():
        return sorted(each.json["type"] for each in hook.got if each.headers["webhook-id"] not in failed)

    async with Gateway(config, create=False):
        await eventually(lambda: len(resent()) >= 2)

    assert resent() == ["approval", "limit"]


async def test_only_a_lasting_problem_is_told(tmp_path, hook, monkeypatch):
    async with Gateway(configure(tmp_path, notify(hook.url))) as gateway:
        gateway.brake.notices.note_health(["a blip"])
        monkeypatch.setattr(notifier, "UNHEALTHY_SECONDS", 0)
        for problems in ([], ["the disk is full"], ["the disk is full"]):
            gateway.brake.notices.note_health(problems)

    [text] = hook.texts("unhealthy")
    assert text.endswith("is not healthy: the disk is full")


@pytest.mark.parametrize(
    ("url", "more", "said"),
    [
        ("hooks.test/hidden", "", "url must be an http or https URL"),
        ("http://hooks.test:hidden/", "", "url must be an http or https URL"),
        ("https://hooks.test/hidden", 'on = ["halts"]', "'halts' is no kind of notice"),
        ("https://hooks.test/hidden", 'format = "teams"', "'teams' is not one of"),
        ("https://hooks.test/hidden", 'secret = "hidden"', "at least 16 bytes"),
        ("https://events.pagerduty.com/v2/enqueue", "", "PagerDuty needs its integration key"),
    ],
)
def test_a_bad_table_is_refused_without_its_secrets(tmp_path, url, more, said):
    with pytest.raises(ConfigError, match=rf"notify\[0\].*{said}") as raised:
        configure(tmp_path, notify(url, more))

    assert "hidden" not in str(raised.value).replace(str(tmp_path), "")


def test_only_the_gateway_needs_the_secret_url(tmp_path):
    config = configure(tmp_path, notify("${NO_SUCH_WEBHOOK}"))

    with pytest.raises(ConfigError, match="NO_SUCH_WEBHOOK"):
        load_config(config.path, serving=True)
