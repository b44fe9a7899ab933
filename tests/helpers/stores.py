"""A real Redis and a real Consul on loopback, and a relay that can cut a host off from them."""

import json
import os
import select
import socket
import subprocess
import threading
from contextlib import suppress

import consul
import redis

from helpers.sandbox import reserve_port, until

SECRET = "s3cret/pass"


class Server:
    """A store that keeps its records in a folder, across restarts. It has a password and TLS."""

    def __init__(self, folder, spared, arguments=()):
        self.folder, self.spared = folder, spared
        self.port, self.tls_port = reserve_port(), reserve_port()
        self.cert, self.key = folder / "cert.pem", folder / "key.pem"
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        request += " -subj /CN=localhost"
        request += f" -addext subjectAltName=IP:127.0.0.1 -out {self.cert} -keyout {self.key}"
        subprocess.run(request.split(), check=True, capture_output=True)
        self.configure()
        self.command += arguments
        self.start()

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, cwd=self.folder)
        self.spared.add(self.process.pid)
        until(self.is_up, f"{self.command[0]} to start", timeout=120)

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.spared.discard(self.process.pid)

    def is_up(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(Exception):
            self.probe()
            return True
        return False

    def url(self, port=None, secret=SECRET, user=""):
        login = f"{user}:{secret.replace('/', '%2F')}"
        return f"{self.scheme}://{login}@127.0.0.1:{port or self.port}"

    def tls_url(self):
        """Give the URL for TLS that names no authority."""
        return self.url(self.tls_port).replace(":", "s:", 1)


class Redis(Server):
    scheme = "redis"

    def configure(self):
        options = f"--bind 127.0.0.1 --port {self.port} --tls-port {self.tls_port}"
        options += f" --tls-cert-file {self.cert} --tls-key-file {self.key} --tls-auth-clients no"
        options += f" --requirepass {SECRET} --appendonly yes --appendfsync always"
        self.command = ["redis-server", *options.split()]
        self.client = redis.Redis.from_url(self.url())

    def probe(self):
        self.client.ping()

    def put(self, key, value):
        self.client.set(key, value)

    def delete(self, key):
        self.client.delete(key)

    def account(self, rules):
        """Give the URL of a new user, who may do everything but what these rules take away."""
        user = os.urandom(4).hex()
        rights = ("on", f">{SECRET}", "~*", "+@all", *rules.split())
        self.client.execute_command("ACL", "SETUSER", user, *rights)
        return self.url(user=user)

    def records(self, prefix):
        return {
            key.decode(): self.client.get(key).decode() for key in self.client.keys(prefix + "*")
        }

    def tls(self, trusted):
        """Give the URL and the variables for a TLS connection."""
        return self.tls_url() + f"?ssl_ca_certs={self.cert}" * trusted, {}


class Consul(Server):
    scheme = "consul"

    def configure(self):
        ports = {name: reserve_port() for name in ("server", "serf_lan")}
        ports |= {"http": self.port, "https": self.tls_port, "dns": -1, "serf_wan": -1}
        settings = {
            **dict.fromkeys(("bind_addr", "client_addr"), "127.0.0.1"),
            **dict.fromkeys(("server", "bootstrap", "disable_update_check"), True),
            "ports": ports,
            "node_name": "test",
            "data_dir": str(self.folder / "data"),
            "cert_file": str(self.cert),
            "key_file": str(self.key),
            "performance": {"raft_multiplier": 1},
            "primary_datacenter": "dc1",
            "acl": {"enabled": True, "default_policy": "deny", "tokens": {"master": SECRET}},
        }
        (self.folder / "consul.json").write_text(json.dumps(settings))
        self.command = ["consul", "agent", "-config-file", "consul.json"]
        self.client = consul.Consul("127.0.0.1", self.port, SECRET)
        self.client.http.session.trust_env = False

    def probe(self):
        self.put("probe", "x")

    def put(self, key, value):
        assert self.client.kv.put(key, value)

    def delete(self, key):
        assert self.client.kv.delete(key)

    def account(self, rules):
        """Give a URL with a new token, which has these rules."""

        def create(kind, **fields):
            address = f"http://127.0.0.1:{self.port}/v1/acl/{kind}"
            headers = {"X-Consul-Token": SECRET}
            answer = self.client.http.session.put(address, json=fields, headers=headers)
            return answer.ok and answer.json()

        name = os.urandom(4).hex()
        until(lambda: create("policy", Name=name, Rules=rules), "Consul to take policies")
        return self.url(secret=create("token", Policies=[{"Name": name}])["SecretID"])

    def records(self, prefix):
        items = self.client.kv.get(prefix, recurse=True)[1] or ()
        return {item["Key"]: item["Value"].decode() for item in items}

    def tls(self, trusted):
        env = {"CONSUL_HTTP_TOKEN": SECRET} | ({"CONSUL_CACERT": str(self.cert)} if trusted else {})
        return f"consuls://127.0.0.1:{self.tls_port}", env


class Relay(threading.Thread):
    """Passes connections on if `open`, drops them if `closed`, and is mute as a `black hole`."""

    def __init__(self, target):
        super().__init__(daemon=True)
        self.target, self.mode, self.peers = target, "open", {}
        self.connections = 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.start()

    def run(self):
        while self.mode != "stopped":
            for end in select.select([self.listener, *self.peers], [], [], 0.2)[0]:
                if end is self.listener:
                    self.accept()
                elif end in self.peers:
                    self.forward(end)
        for end in (self.listener, *self.peers):
            end.close()

    def accept(self):
        client, _ = self.listener.accept()
        self.connections += 1
        try:
            server = socket.create_connection(("127.0.0.1", self.target))
        except OSError:
            client.close()
        else:
            self.peers |= {client: server, server: client}

    def forward(self, end):
        with suppress(OSError):
            data = end.recv(65536)
            if data and self.mode != "closed":
                self.peers[end].sendall(data if self.mode == "open" else b"")
                return
        peer = self.peers.pop(end)
        del self.peers[peer]
        end.close()
        peer.close()
