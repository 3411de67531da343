env: CartPole-v1
env_kwargs: {}
wrappers: []
backend: auto
workdir: code
algorithm: a3c
seed: 1
network:
  kind: auto
  hidden:
  - 8
  activation: auto
  shared: auto
  image_layout: auto
  log_std: -0.5
  trunk_kwargs: {}
normalize_observations: true
stop:
  steps: 2000
  info: {}
evaluation:
  episodes: 20
  max_steps: auto
workers: 0
envs_per_worker: auto
cpus_per_worker: 1
gpus_per_worker: 0
step_timeout: auto
checkpoint_seconds: 20
pip: []
rollout_steps: auto
gamma: 0.99
gae_lambda: 0.95
objective: start-value
critic_targets: lambda
normalize_returns: true
normalize_advantages: true
clip_rewards: auto
entropy_weight: 0.0
value_weight: 0.5
optimizer: adam
learning_rate: 0.01
critic_learning_rate: auto
momentum: 0.5
schedule: constant
max_grad_norm: 0.5
max_staleness: auto
pushes_per_update: auto
