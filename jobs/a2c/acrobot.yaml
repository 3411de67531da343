env: Acrobot-v1
algorithm: a2c
workers: 2
envs_per_worker: 16
rollout_steps: 8
gamma: 0.99
gae_lambda: 0.95
entropy_weight: 0
learning_rate: 3e-3
critic_learning_rate: 6e-3
momentum: 0.5
schedule: linear
stop: {steps: 3e5}
