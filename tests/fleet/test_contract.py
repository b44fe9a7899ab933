"""What a lease needs of a store, asked in process of a real Redis and a real Consul."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import noexcuses as nx
from helpers.fleets import NAMES, either_store

pytestmark = either_store

LIFE = 3600


def record(serial):
    return f"noexcuses 1 state=running serial={serial}"


@pytest.fixture
def connect(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    kind = nx.RedisStore if server.scheme == "redis" else nx.ConsulStore
    return lambda: kind(server.url())


@pytest.fixture
def key():
    return f"{os.urandom(4).hex()}/root/job/2027-01-04T02:00Z"


def test_a_record_is_replaced_only_from_its_latest_version(connect, key):
    store = connect()
    text, missing = store.read(key)
    assert text == "" and store.swap(key, missing, record(1), LIFE)
    text, first = store.read(key)
    assert text == record(1) and store.swap(key, first, record(2), LIFE)
    for stale in (missing, first):
        assert not store.swap(key, stale, record(3), LIFE)
    assert connect().read(key)[0] == record(2)


def test_one_of_many_who_race_gets_a_record(connect, key):
    _, missing = connect().read(key)
    with ThreadPoolExecutor(8) as threads:
        won = list(threads.map(lambda n: connect().swap(key, missing, record(n), LIFE), range(8)))
    assert won.count(True) == 1 and connect().read(key)[0] == record(won.index(True))


@pytest.mark.parametrize("rubbish", ["rubbish", "", "noexcuses 1 state=odd"])
def test_rubbish_does_not_pass_for_a_missing_record(connect, server, key, rubbish):
    server.put(key, rubbish)
    with pytest.raises(nx.Failure, match="garbled"):
        nx.decode_record(key, connect().read(key)[0])


@pytest.mark.parametrize("place", [("{}", "2027-01-04T02:00Z"), (".lock", "{}")])
def test_no_two_names_share_a_record(connect, key, place):
    store, config = connect(), nx.Config(fleetprefix=f"{key}/")
    keys = [nx.fleet_key(config, "root", *(part.format(name) for part in place)) for name in NAMES]
    for number, each in enumerate(keys):
        assert store.swap(each, store.read(each)[1], record(number), LIFE)
    assert [store.read(each)[0] for each in keys] == list(map(record, range(len(keys))))


def test_a_probe_leaves_nothing(connect, server, key):
    connect().probe(key)
    assert server.records(key) == {}


@pytest.mark.slow
def test_a_record_and_its_version_outlast_a_crash_of_the_store(connect, server, key):
    store = connect()
    assert store.swap(key, store.read(key)[1], record(1), LIFE)
    before = store.read(key)
    server.stop()
    server.start()
    assert connect().read(key) == before
