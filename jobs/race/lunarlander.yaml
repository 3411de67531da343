env: LunarLander-v3
algorithm: a3c-ppo
workers: 2
envs_per_worker: 12
rollout_steps: 256
epochs: 4
learning_rate: 3e-3
gamma: 0.997
gae_lambda: 0.97
entropy_weight: 0.01
stop: {return: 200, steps: 2e6}
