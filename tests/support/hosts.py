"""Two hosts: network namespaces on one bridge, inside a namespace that has no other network."""

import os
import shutil
import subprocess

import pytest

HOST_ADDRESSES = {"node0": "192.0.2.1", "node1": "192.0.2.2"}


class TwoHosts:
    """As on Debian, a host's own name resolves to 127.0.1.1, and the other's to its address."""

    def __init__(self, directory):
        self.directory, self.namespace_holders = directory, {}

    def create(self):
        self._create_namespace("switch", ["unshare", "--net"])
        self._run("switch", "ip link add name bridge0 type bridge && ip link set bridge0 up")
        name_service = self.directory / "nsswitch.conf"
        name_service.write_text("passwd: files\ngroup: files\nhosts: files\n")
        for name, address in HOST_ADDRESSES.items():
            addresses = {"localhost": "127.0.0.1"} | HOST_ADDRESSES | {name: "127.0.1.1"}
            hosts_file = self.directory / f"{name}.hosts"
            hosts_file.write_text("".join(f"{ip} {host}\n" for host, ip in addresses.items()))
            unshare = self.build_command("switch", "unshare", "--net", "--uts", "--mount")
            pid = self._create_namespace(name, unshare)
            self._run(
                "switch",
                f"""ip link add name {name} type veth peer name eth0 netns {pid}
                ip link set {name} master bridge0 up""",
            )
            self._run(
                name,
                f"""hostname {name}
                mount --bind '{hosts_file}' /etc/hosts
                mount --bind '{name_service}' /etc/nsswitch.conf
                ip address add {address}/24 dev eth0
                ip link set lo up
                ip link set eth0 up""",
            )

    def build_command(self, host, *argv):
        namespaces = ["--net", "--uts", "--mount"] if host in HOST_ADDRESSES else ["--net"]
        target = f"--target={self.namespace_holders[host].pid}"
        return ["nsenter", target, *namespaces, f"--wd={os.getcwd()}", *argv]

    def set_link(self, host, is_up):
        """Detach the host from the bridge, which drops its packets with no error, or attach it."""
        self._run("switch", f"ip link set {host} {'master bridge0' if is_up else 'nomaster'}")

    def close(self):
        for holder in self.namespace_holders.values():
            holder.communicate()

    def _create_namespace(self, name, unshare):
        command = [*unshare, "sh", "-c", "echo ready; exec cat"]  # until its input is closed
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.namespace_holders[name] = holder
        assert holder.stdout.readline() == b"ready\n"
        return holder.pid

    def _run(self, host, script):
        subprocess.run(self.build_command(host, "sh", "-ec", script), check=True)


@pytest.fixture
def two_hosts(tmp_path, monkeypatch):
    has_tools = all(map(shutil.which, ["ip", "unshare", "nsenter"]))
    if not has_tools or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    hosts = TwoHosts(tmp_path)
    try:
        hosts.create()
        yield hosts
    finally:
        hosts.close()
