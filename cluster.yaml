# A Ray cluster on your own machines. Fill in the addresses and the login, then, from this folder:
#
#     ray up cluster.yaml
#
# Each machine needs SSH, rsync and Python 3.11 or newer with venv. See docs/cluster.md.
cluster_name: rl-cluster

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]

auth:
  ssh_user: LOGIN
  ssh_private_key: ~/.ssh/id_ed25519  # copied to the head, which logs in to the workers with it

# `ray up` copies ~/.ray/auth_token to every machine, and makes one first if there is none.
auth_mode: token

file_mounts:
  ~/.rl_cluster/source/pyproject.toml: pyproject.toml
  ~/.rl_cluster/source/README.md: README.md
  ~/.rl_cluster/source/rl_cluster: rl_cluster
rsync_exclude: [__pycache__]

setup_commands:
  - chmod 700 ~/.rl_cluster
  - test -d ~/.rl_cluster/venv || python3 -m venv ~/.rl_cluster/venv
  - ~/.rl_cluster/venv/bin/python -m pip install --quiet ~/.rl_cluster/source
  # Ray's launcher runs `ray`, and jobs run `python`, from a shell that has read this file.
  - grep -qs rl_cluster/venv ~/.bashrc || echo 'export PATH=~/.rl_cluster/venv/bin:$PATH' >> ~/.bashrc

# With these health checks Ray gives up on a silent machine after about 15 s, not about a minute.
# The first autoscaler brings such a machine back. The second, in Ray 2.61, takes a head of this
# provider for a terminated worker, and from then on starts no machine.
# Ray opens its folder, with every job's code and logs, to all users, so it lies inside a private one.
# The workers use the same path as the head.
head_start_ray_commands:
  - ray stop
  - install -d -m 700 /tmp/rl-$(id -un)
  - >-
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_REPORT_URL=disabled
    RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=2000 RAY_health_check_failure_threshold=5
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --temp-dir=/tmp/rl-$(id -un)/ray --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - install -d -m 700 /tmp/rl-$(id -un)
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
