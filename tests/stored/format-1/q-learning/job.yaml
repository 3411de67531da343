env: CartPole-v1
env_kwargs: {}
wrappers: []
backend: auto
workdir: code
algorithm: q-learning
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
  steps: 6000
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
gae_lambda: 0.9
normalize_returns: true
clip_rewards: auto
optimizer: adam
learning_rate: 0.001
momentum: 0.9
schedule: constant
max_grad_norm: 0.5
max_staleness: auto
pushes_per_update: auto
exploration: epsilon-greedy
epsilon: 0.1
exploration_steps: 100000
target_period: 5
