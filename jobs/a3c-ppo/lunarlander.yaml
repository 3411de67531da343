env: LunarLander-v3
algorithm: a3c-ppo
gamma: 0.999
gae_lambda: 0.98
entropy_weight: 0.01
rollout_steps: 128
learning_rate: 2e-3
schedule: linear
stop: {steps: 6e5}
