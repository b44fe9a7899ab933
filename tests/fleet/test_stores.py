"""How a store is reached, and what --check finds out about it."""

import re
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest

from helpers import fleets, stores
from helpers.sandbox import reserve_port, until

pytestmark = [pytest.mark.needs("openssl")]
needs_redis = pytest.mark.needs("redis-server")
needs_consul = pytest.mark.needs("consul")

LINE = "@daily noexcuses --once true"


@pytest.fixture
def consul(shared_consul):
    return shared_consul


@pytest.fixture
def redis(box):
    """Give a function that starts a Redis with further arguments."""

    def start(*arguments):
        return stores.Redis(Path(tempfile.mkdtemp(dir=box.dir)), set(), arguments)

    return start


@pytest.fixture
def host(box):
    host = box.host("cron1")
    host.prefix = f"{box.dir.name}/"
    host.configure(fleetprefix=host.prefix)
    host.crontab(LINE)
    return host


def check(host, url, status, **options):
    """Give all that --check says, besides the cron, the line, its next starts and advice."""
    host.configure(fleet=url)
    result = host.nx("--check", status=status, **options)
    said = result.out + result.err
    assert "s3cret" not in said
    said = re.sub(
        r"(?m)^(cron: .*|.*: noexcuses --once true| +next: .*|.*: advice: .*)\n", "", said
    )
    return said.lower()


@pytest.mark.slow
@fleets.CONSUL_GROUP
@needs_consul
@pytest.mark.parametrize("token", ["", "the-jobs-own"])
def test_the_urls_token_wins_and_the_job_keeps_its_own(host, consul, token):
    host.configure(fleet=consul.url())
    result = host.nx("--once", "printenv", "CONSUL_HTTP_TOKEN", env={"CONSUL_HTTP_TOKEN": token})
    assert result.out == f"{token}\n"
    host.crontab(f'CONSUL_HTTP_TOKEN="{token}"', LINE)
    assert host.nx("-q", "--check").err == ""


@pytest.mark.slow
@fleets.CONSUL_GROUP
@needs_consul
def test_the_jobs_other_variables_do_not_change_the_way_to_consul(host, consul):
    host.configure(fleet=consul.url())
    nowhere = f"http://127.0.0.1:{reserve_port()}"
    env = dict.fromkeys(("CONSUL_HTTP_ADDR", "http_proxy", "ALL_PROXY"), nowhere)
    env |= {"CONSUL_HTTP_SSL": "true", "CONSUL_CACERT": "/missing", "SSL_CERT_FILE": "/missing"}
    assert host.nx("--once", "echo", "ran", env=env).out == "ran\n"


@pytest.mark.slow
@fleets.CONSUL_GROUP
@needs_consul
def test_the_datacenter_is_the_one_that_the_url_names(box, host, consul):
    job = box.job(allowed=True)
    assert "datacenter" in check(host, consul.url() + "?dc=atlantis", status=1)
    host.configure(lease=12)
    assert "datacenter" in host.nx("--once", job, status=75).err
    assert not job.starts and not consul.records(host.prefix)
    host.configure(fleet=consul.url() + "?dc=dc1")
    host.settle()
    assert len(job.successes) == 1


@pytest.mark.parametrize("option", ["colour=red", "colour"])
@pytest.mark.slow
@fleets.CONSUL_GROUP
@needs_consul
def test_an_unknown_option_of_consuls_url_is_an_error(box, host, consul, option):
    job = box.job(allowed=True)
    assert "option" in check(host, f"{consul.url()}?dc=dc1&{option}", status=1)
    assert "option" in host.nx("--once", job, status=75).err and not job.starts


@pytest.mark.slow
@pytest.mark.parametrize("place", ["system", "SSL_CERT_FILE", "SSL_CERT_DIR"])
@fleets.either_store
@pytest.mark.sampled
def test_an_authority_is_found_where_openssl_looks(box, host, server, place):
    env = {}
    if place == "system":
        bundle = Path(ssl.get_default_verify_paths().openssl_cafile)
        box.overlay(bundle.parent)
        bundle.unlink(missing_ok=True)
        shutil.copy(server.cert, bundle)
    elif place == "SSL_CERT_FILE":
        env[place] = str(server.cert)
    else:
        env[place] = str(box.folder("authorities"))
        shutil.copy(server.cert, env[place])
        subprocess.run(["openssl", "rehash", env[place]], check=True)
    host.crontab(*map("=".join, env.items()), LINE)
    assert check(host, server.tls_url(), status=0, env=env) == ""
    assert host.nx("--once", "echo", "ran", env=env).out == "ran\n"


@fleets.either_store
def test_a_certificate_for_another_name_is_refused(host, server):
    host.configure(fleet=server.tls_url().replace("127.0.0.1", "127.1"))
    warning = host.nx("--once", "true", env={"SSL_CERT_FILE": str(server.cert)}, status=75).err
    assert "match" in warning


@fleets.either_store
def test_check_needs_no_right_outside_the_prefix_and_leaves_nothing(host, server):
    if isinstance(server, stores.Redis):
        rules = f"resetkeys ~{host.prefix}*"
    else:
        rules = f'key_prefix "{host.prefix}" {{ policy = "write" }}'
    assert check(host, server.account(rules), status=0) == ""
    assert server.records(host.prefix) == {}


@pytest.mark.slow
@fleets.CONSUL_GROUP
@needs_consul
def test_check_fails_for_a_token_that_can_only_read(host, consul):
    said = check(host, consul.account('key_prefix "" { policy = "read" }'), status=1)
    assert "permission" in said or "write" in said


@pytest.mark.slow
@needs_redis
@pytest.mark.parametrize(
    ("rules", "causes"),
    [
        ("-eval", ["eval"]),
        ("-@write", ["permission", "can't run"]),
        ("resetkeys %R~*", ["permission"]),
        ("-expire -pexpire -set", ["permission", "can't run"]),
    ],
)
def test_check_fails_for_a_user_who_lacks_a_right(host, redis, rules, causes):
    server = redis()
    said = check(host, server.account(rules), status=1)
    assert any(cause in said for cause in causes), said
    assert server.records(host.prefix) == {}


@needs_redis
def test_check_fails_for_a_replica(host, redis):
    primary = redis("--repl-diskless-sync-delay", "0")
    replica = redis("--replicaof", "127.0.0.1", str(primary.port), "--masterauth", stores.SECRET)
    until(lambda: replica.is_up() and replica.client.info()["master_link_status"] == "up")
    assert "replica" in check(host, replica.url(), status=1)


@needs_redis
@pytest.mark.parametrize(
    ("setting", "cause"), [("maxmemory", "memory"), ("min-replicas-to-write", "replicas")]
)
def test_check_fails_for_a_redis_that_takes_no_writes(host, redis, setting, cause):
    assert cause in check(host, redis(f"--{setting}", "1").url(), status=1)


@pytest.mark.slow
@needs_redis
@pytest.mark.parametrize("has_slots", [False, True])
def test_check_fails_for_a_node_of_a_cluster_even_if_it_has_the_probes_slot(host, redis, has_slots):
    cluster = ("--cluster-enabled", "yes", "--cluster-require-full-coverage", "no")
    node = redis(*cluster, "--cluster-port", str(reserve_port()))
    if has_slots:
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 1, 16383)
        until(lambda: node.client.cluster("INFO")["cluster_state"] == "ok")
    assert "cluster" in check(host, node.url(), status=1)


@pytest.fixture(params=["renamed", "forbidden"])
def managed(request, redis):
    """Give a function that starts a Redis which refuses CONFIG, and gives its URL."""

    def start(*arguments):
        if request.param == "renamed":
            return redis(*arguments, "--rename-command", "CONFIG", "hidden").url()
        return redis(*arguments).account("-config")

    return start


@needs_redis
def test_check_says_what_a_managed_redis_hides_and_passes(host, managed):
    assert "appendfsync" in check(host, managed(), status=0)
    assert host.nx("--once", "echo", "ran").out == "ran\n"


@pytest.mark.slow
@needs_redis
@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("--appendonly no", "appendonly yes"),
        ("--maxmemory 1gb --maxmemory-policy allkeys-lru", "noeviction"),
    ],
)
def test_check_fails_for_a_managed_redis_that_can_forget(host, managed, arguments, remedy):
    assert remedy in check(host, managed(*arguments.split()), status=1)


@needs_redis
def test_check_passes_a_redis_that_refuses_info_as_well(host, redis):
    assert "appendonly" in check(host, redis().account("-config -info"), status=0)


@fleets.either_store
def test_check_reaches_the_store_with_the_crontabs_variables(host, server):
    host.crontab(f"SSL_CERT_FILE={server.cert}", LINE)
    assert check(host, server.tls_url(), status=0) == ""


@pytest.mark.slow
@fleets.CONSUL_GROUP
@needs_consul
def test_check_tries_each_lines_own_token(host, consul):
    url = f"consul://127.0.0.1:{consul.port}"
    rows = (f"CONSUL_HTTP_TOKEN={stores.SECRET}", LINE)
    host.crontab(*rows)
    assert check(host, url, status=0) == ""
    host.crontab(*rows, "CONSUL_HTTP_TOKEN=revoked", LINE)
    assert "line 5" in check(host, url, status=1)
