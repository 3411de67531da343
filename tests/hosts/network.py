"""Several hosts on one machine, joined by a switch that has no route out. Needs root.

Each host has its own network, mount, PID and host-name namespaces: its own address, home folder,
/tmp and process table. It shares only the system's programs and this Python's packages.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

LOGIN = "trainer"
HOME = f"/home/{LOGIN}"
VENV = f"{HOME}/.rl_cluster/venv"
PROJECT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {
    "HOME": HOME,
    "PATH": f"{VENV}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "RAY_USAGE_STATS_ENABLED": "0",
}

# With no route out pip cannot download, so a host boots with the dependencies in its venv, but
# without rl_cluster, and with the checkout hidden.
BOOT = """
hostname {name}
mount -t tmpfs disk /mnt
mkdir -p /mnt/python /mnt/etc /mnt/etc-work /mnt/keys /mnt/source
mount --bind {prefix} /mnt/python
cp {keys}/* /mnt/keys
cp -r {project}/{{cluster.yaml,pyproject.toml,README.md,rl_cluster}} /mnt/source
for folder in {project} /tmp /dev/shm /run /home; do mount -t tmpfs disk $folder; done
mount -t overlay overlay -o lowerdir=/etc,upperdir=/mnt/etc,workdir=/mnt/etc-work /etc
mkdir -p {prefix} /run/sshd {home}/.ssh {home}/.config/pip
mount --bind /mnt/python {prefix}
sed -i '1i {login}:*:0:0::{home}:/bin/bash' /etc/passwd
printf '127.0.0.1 localhost\\n{address} {name}\\n' > /etc/hosts
echo 'hosts: files' > /etc/nsswitch.conf
rm -f /etc/profile.d/*
cp /mnt/keys/key.pub {home}/.ssh/authorized_keys
printf '[global]\\nno-index = true\\nno-build-isolation = false\\n' > {home}/.config/pip/pip.conf
echo 'export RAY_worker_niceness=0' > {home}/.bashrc
{python} -m venv --without-pip {venv}
echo {packages} > $(echo {venv}/lib/*/site-packages)/dependencies.pth
sed '1c #!{venv}/bin/python' {prefix}/bin/ray > {venv}/bin/ray
chmod +x {venv}/bin/ray
ip link set lo up
/usr/sbin/sshd -f /dev/null -h /mnt/keys/key -o StrictModes=no -o PasswordAuthentication=no
"""


class Namespace:
    """A set of namespaces that lasts until it is closed, or until this process ends."""

    def __init__(self, boot=""):
        unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._holder = subprocess.Popen(
            [*unshare, "bash", "-ec", f"{boot}\necho ready; cat; true"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=ENVIRONMENT,
            text=True,
        )
        assert self._holder.stdout.readline() == "ready\n", "the namespace did not boot"
        holder = self._holder.pid
        self.pid = int(Path(f"/proc/{holder}/task/{holder}/children").read_text())

    def run(self, script, timeout=180, check=True):
        """Runs a shell script inside and returns what it printed on standard output."""
        enter = f"nsenter --target {self.pid} --net --mount --uts --pid".split()
        # Files, not pipes: a daemon that the script leaves behind would hold a pipe open.
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            status = subprocess.run(
                [*enter, "bash", "-ec", f"cd ~ 2>/dev/null || cd /\n{script}"],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=ENVIRONMENT,
                timeout=timeout,
                check=False,
            ).returncode
            out.seek(0)
            err.seek(0)
            printed = out.read()
            assert not (check and status), f"{script}\n{printed[-3000:]}\n{err.read()[-3000:]}"
        return printed

    def path(self, inside):
        """A file of this host, as seen from outside."""
        return Path(f"/proc/{self.pid}/root{inside}")

    def write(self, path, text):
        self.run(f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} > {path}")

    def close(self):
        self._holder.communicate()


class Network:
    """The switch, and the hosts that are plugged into it. The user sits at `laptop`."""

    def __init__(self, names):
        self.address = {name: f"10.77.0.{i}" for i, name in enumerate(["laptop", *names], 1)}
        self.hosts = {}
        self._keys = tempfile.TemporaryDirectory()
        key = os.path.join(self._keys.name, "key")
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        self._switch = Namespace("mount -t tmpfs disk /run; ip link add lan type bridge; ip link set lan up")
        self.laptop = self.boot("laptop")
        self.laptop.run("python -m pip install --quiet /mnt/source")

    def boot(self, name):
        host = self.hosts[name] = Namespace(
            BOOT.format(
                name=name,
                address=self.address[name],
                keys=self._keys.name,
                project=PROJECT,
                prefix=sys.prefix,
                python=os.path.realpath(sys.executable),
                packages=sysconfig.get_path("purelib"),
                login=LOGIN,
                home=HOME,
                venv=VENV,
            )
        )
        link = f"ip link add {name} netns {self._switch.pid} type veth peer eth0 netns {host.pid}"
        subprocess.run(link.split(), check=True)
        self._switch.run(f"ip link set {name} master lan up")
        host.run(f"ip address add {self.address[name]}/24 dev eth0; ip link set eth0 up")
        return host

    def ray_up(self, head, workers):
        """Starts the cluster from cluster.yaml, and a tunnel from the laptop to its Jobs API."""
        config = (PROJECT / "cluster.yaml").read_text()
        for blank, value in {
            "HEAD_ADDRESS": self.address[head],
            "WORKER_ADDRESS": ", ".join(self.address[name] for name in workers),
            "LOGIN": LOGIN,
            "~/.ssh/id_ed25519": "/mnt/keys/key",
        }.items():
            config = config.replace(blank, value)
        self.laptop.write("/mnt/source/cluster.yaml", config)
        self.laptop.run("cd /mnt/source; ray up --yes cluster.yaml", timeout=400)
        self.laptop.run("cd /mnt/source; setsid -f ray dashboard cluster.yaml >/tmp/tunnel 2>&1")
        wait_until(lambda: ":8265" in self.laptop.run("ss -ltn"), "the tunnel opens")

    def power_off(self, name):
        """Pulls the cable first, so that no peer is told that the connections have closed."""
        self._switch.run(f"ip link delete {name}")
        self.hosts.pop(name).close()

    def cut(self, name):
        self._switch.run(
            f"nft 'add table netdev {name}; add chain netdev {name} cut"
            f" {{ type filter hook ingress device {name} priority 0; policy drop; }}'"
        )
        self.hosts[name].run(
            "nft 'add table netdev cut; add chain netdev cut cut"
            " { type filter hook ingress device eth0 priority 0; policy drop; }'"
        )

    def heal(self, name):
        self._switch.run(f"nft delete table netdev {name}")
        self.hosts[name].run("nft delete table netdev cut")

    def delay(self, name, milliseconds):
        """Delays each direction of a host's link, so its round trips grow by twice as much."""
        near, far, wire = f"{name}-a", f"{name}-b", f"/run/{name}"
        self._switch.run(f"""
            ip link add {name}-br type bridge; ip link set {name}-br up
            ip tuntap add {near} mode tap; ip link set {near} master {name}-br up
            ip tuntap add {far} mode tap; ip link set {far} master lan up
            vde_switch --daemon --hub --tap {near} --sock {wire}
            setsid -f sh -c 'sleep infinity | wirefilter -v {wire}:tap://{far} -d {milliseconds}'
            ip link set {name} master {name}-br
        """)

    def close(self):
        for namespace in [*self.hosts.values(), self._switch]:
            namespace.close()
        self._keys.cleanup()


def wait_until(condition, what, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s until {what}"
        time.sleep(0.5)
    return result
