env: LunarLander-v3
algorithm: a3c-ppo
gamma: 0.999
gae_lambda: 0.98
entropy_weight: 0.01
stop: {steps: 4e5}
