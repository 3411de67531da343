env: LunarLander-v3
algorithm: a2c
workers: 2
envs_per_worker: 2
rollout_steps: 64
gae_lambda: 1
learning_rate: 4e-3
critic_learning_rate: 2e-3
momentum: 0
schedule: linear
stop: {steps: 2e5}
