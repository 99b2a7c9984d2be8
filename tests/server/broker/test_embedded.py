import queue
import socket
from contextlib import contextmanager

import pytest
from amqtt.broker import Broker
from amqtt.contexts import Action
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from common.errors import OperationFailedError
from common.messaging.credentials import BrokerAddress, Identity
from common.messaging.mqtt_client import disconnect_client
from server.broker.embedded import LOOPBACK_HOST, _AccessControlBroker, find_free_port, run_embedded_broker


@pytest.fixture(scope="module")
def members():
    soc = Identity.generate_for_soc(BrokerAddress(host=LOOPBACK_HOST, port=find_free_port()))
    identities = {"soc": soc, "a": soc.generate_for_gateway("a"), "b": soc.generate_for_gateway("b")}

    def verify_credentials(name, password):
        return name in identities and soc.verify_password(name, identities[name].public_key, password)

    with run_embedded_broker(soc.broker.port, verify_credentials):
        yield identities


@contextmanager
def connect_client(members, name, password=None, has_will=False):
    """Yield a paho client, and a function that returns its next CONNACK result, SUBACK result or message."""
    events, client = queue.Queue(), Client(CallbackAPIVersion.VERSION2)
    if name:
        client.username_pw_set(name, members[name].password if password is None else password)
    if has_will:
        client.will_set("fedids/fleet/model", b"x")
    client.on_connect = lambda _, __, ___, reason_code, ____: events.put(not reason_code.is_failure)
    client.on_subscribe = lambda _, __, ___, reason_codes, ____: events.put(not reason_codes[0].is_failure)
    client.on_message = lambda _, __, message: events.put((message.topic, message.payload))
    client.connect(LOOPBACK_HOST, members["soc"].broker.port)
    client.loop_start()
    try:
        yield client, lambda: events.get(timeout=30)
    finally:
        disconnect_client(client)


def test_broker_accepts_only_enrolled_clients(members):
    def is_accepted(*login, **options):
        with connect_client(members, *login, **options) as (_, get_event):
            return get_event()

    assert is_accepted("a")
    assert not is_accepted(None)
    assert not is_accepted("a", "guess")
    assert not is_accepted("soc", members["a"].password)
    assert not is_accepted("c", members["soc"].generate_for_gateway("c").password)
    assert not is_accepted("a", has_will=True)


@pytest.mark.parametrize(
    ("topic_filter", "is_granted"),
    [
        ("fedids/fleet/+", True),
        ("fedids/to/a/+", True),
        ("fedids/to/b/+", False),
        ("fedids/from/+/+", False),
        ("#", False),
    ],
)
def test_gateway_subscribes_only_to_own_topics(members, topic_filter, is_granted):
    with connect_client(members, "a") as (gateway, get_event):
        assert get_event()
        gateway.subscribe(topic_filter)
        assert get_event() is is_granted


def test_gateway_publishes_only_to_own_topics_which_other_gateways_cannot_read(members):
    with connect_client(members, "soc") as (soc, get_soc_event), connect_client(members, "a") as (gateway, _):
        assert get_soc_event()
        soc.subscribe("fedids/#", 1)
        assert get_soc_event()
        for topic in "fedids/fleet/model", "fedids/from/b/update", "fedids/to/b/receipt", "fedids/from/a/update":
            gateway.publish(topic, b"from a", qos=1, retain=True)
        assert get_soc_event() == ("fedids/from/a/update", b"from a")
        with connect_client(members, "b") as (other, get_event):
            assert get_event()
            other.subscribe("fedids/to/b/+")
            assert get_event() is True
            soc.publish("fedids/to/b/receipt", b"first")
            assert get_event() == ("fedids/to/b/receipt", b"first")


def test_broker_error_names_port_in_use():
    with socket.create_server((LOOPBACK_HOST, 0)) as listener:
        port = listener.getsockname()[1]
        with (
            pytest.raises(OperationFailedError, match=f"{port}: Address already in use"),
            run_embedded_broker(port, lambda *_: False),
        ):
            pass


def test_amqtt_calls_the_private_methods_that_enforce_access(members, monkeypatch):
    """If this fails after an upgrade of amqtt, the broker may be enforcing no topic rules."""
    calls = set()

    def record_calls(method_name):
        assert hasattr(Broker, method_name)
        override = vars(_AccessControlBroker)[method_name]

        async def record_call(*arguments, **options):
            result = await override(*arguments, **options)
            actions = [value for value in (*arguments, *options.values()) if isinstance(value, Action)]
            calls.add(actions[0] if actions else method_name)
            return result

        monkeypatch.setattr(_AccessControlBroker, method_name, record_call)

    record_calls("_topic_filtering")
    record_calls("_publish_retained_messages_for_subscription")
    with connect_client(members, "soc") as (soc, get_event):
        assert get_event()
        soc.subscribe("fedids/to/c/+")
        assert get_event()
        soc.publish("fedids/to/c/receipt", b"x")
        assert get_event() == ("fedids/to/c/receipt", b"x")
    assert calls == {
        Action.SUBSCRIBE,
        Action.PUBLISH,
        Action.RECEIVE,
        "_publish_retained_messages_for_subscription",
    }
