env: LunarLander-v3
algorithm: a3c-ppo
gamma: 0.999
gae_lambda: 0.98
entropy_weight: 0.01
learning_rate: 2e-3
schedule: linear
stop: {steps: 8e5}
