env: CartPole-v1
env_kwargs: {}
wrappers: []
backend: auto
workdir: code
algorithm: genetic
seed: 1
network:
  kind: auto
  hidden: auto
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
episodes: 8
population: 16
noise: 0.5
