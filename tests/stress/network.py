"""Hosts on a private bridge, each with its own network namespace and a folder that only it sees.

It must run inside `unshare --map-root-user --net --mount`, which reaches nothing outside.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

SERVER_NAME = "fl.example.org"


def run(command):
    subprocess.run(command.split(), check=True)


class Network:
    """The first host answers to `SERVER_NAME`."""

    def __init__(self, root, hosts):
        assert "eth0" not in dict(socket.if_nameindex()).values(), "run this through `make`"
        self.root, self.hosts, self.processes = root, list(hosts), []
        run("mount -t tmpfs none /run")
        run("ip link add hub type bridge")
        run("ip link set hub up")
        for number, host in enumerate(self.hosts):
            (root / host).mkdir()
            run(f"ip netns add {host}")
            run(f"ip link add wire{number} type veth peer name eth0 netns {host}")
            run(f"ip link set wire{number} master hub up")
            run(f"ip -n {host} address add 10.0.0.{number + 1}/24 dev eth0")
            run(f"ip -n {host} link set eth0 up")
        Path("/run/hosts").write_text(f"10.0.0.1 {SERVER_NAME}\n")
        run("mount --bind /run/hosts /etc/hosts")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def start(self, host, script):
        """Start a shell script in the host's folder. Its last command becomes the process."""
        environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        *first, last = script.strip().replace("\\\n", "").splitlines()
        lines = [f"mount --bind {self.root / host} {self.root}", f"cd {self.root}", *first]
        command = ["ip", "netns", "exec", host, "bash", "-ec", "\n".join([*lines, f"exec {last}"])]
        with (self.root / f"{host}.log").open("ab") as log:
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment | {"OMP_NUM_THREADS": "1"}
            )
        self.processes.append(process)
        return process

    def finish(self, host, process):
        assert process.wait(600) == 0, self.log(host)
        assert "Traceback" not in self.log(host), self.log(host)

    def do(self, host, script):
        self.finish(host, self.start(host, script))

    def log(self, host):
        return (self.root / f"{host}.log").read_text()

    def plug(self, host, *, connected):
        """While it is unplugged, a host's packets vanish without an error."""
        run(f"ip link set wire{self.hosts.index(host)} {'master hub' if connected else 'nomaster'}")
