env: LunarLander-v3
algorithm: a2c
workers: 2
envs_per_worker: 8
rollout_steps: 8
gamma: 0.995
gae_lambda: 0.95
entropy_weight: 0
learning_rate: 3e-3
critic_learning_rate: 6e-3
momentum: 0.5
schedule: linear
stop: {steps: 2e5}
