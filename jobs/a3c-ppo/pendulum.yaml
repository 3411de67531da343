env: Pendulum-v1
algorithm: a3c-ppo
gamma: 0.95
gae_lambda: 0.9
learning_rate: 3e-3
epochs: 10
schedule: linear
stop: {steps: 9.9e4}
