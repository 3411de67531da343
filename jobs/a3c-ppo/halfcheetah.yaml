env: HalfCheetah-v5
algorithm: a3c-ppo
gamma: 0.98
gae_lambda: 0.92
network: {log_std: -1}
schedule: linear
stop: {steps: 9.9e5}
