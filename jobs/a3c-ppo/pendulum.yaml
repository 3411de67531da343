env: Pendulum-v1
algorithm: a3c-ppo
gamma: 0.95
learning_rate: 2e-3
stop: {steps: 9.5e4}
