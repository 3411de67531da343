# An autoscaling cluster on AWS with spot workers. It passes Ray's schema but has not been launched.
#
#     pip install boto3 && ray up cluster-aws.yaml
#
# A job with `workers: {min: 2, max: 64}` makes it grow; idle workers go after five minutes.
cluster_name: rl-cluster
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu
auth_mode: token

head_node_type: head
available_node_types:
  head:  # On demand: it holds the driver, the parameter server and the run folders.
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &image UBUNTU_24_04_IMAGE_ID
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}]
    resources: {CPU: 2}  # Of four, so that the server has cores to itself.
  spot:
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: c7i.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
    resources: {CPU: 8}

file_mounts:
  ~/.rl_cluster/source/pyproject.toml: pyproject.toml
  ~/.rl_cluster/source/README.md: README.md
  ~/.rl_cluster/source/rl_cluster: rl_cluster
rsync_exclude: [__pycache__]

setup_commands:
  - chmod 700 ~/.rl_cluster
  - sudo apt-get update && sudo apt-get install --yes python3-venv
  - test -d ~/.rl_cluster/venv || python3 -m venv ~/.rl_cluster/venv
  - ~/.rl_cluster/venv/bin/python -m pip install --quiet ~/.rl_cluster/source boto3
  - grep -qs rl_cluster/venv ~/.bashrc || echo 'export PATH=~/.rl_cluster/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - install -d -m 700 /tmp/rl-$(id -un)
  - >-
    RAY_USAGE_STATS_REPORT_URL=disabled
    RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=2000 RAY_health_check_failure_threshold=5
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --temp-dir=/tmp/rl-$(id -un)/ray --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - install -d -m 700 /tmp/rl-$(id -un)
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
