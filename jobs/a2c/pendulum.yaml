env: Pendulum-v1
algorithm: a2c
workers: 2
envs_per_worker: 16
rollout_steps: 8
gamma: 0.95
gae_lambda: 0.9
entropy_weight: 0
learning_rate: 2e-3
critic_learning_rate: 5e-3
momentum: 0.9
normalize_advantages: false
schedule: linear
network: {activation: relu, log_std: 0}
stop: {steps: 4e5}
