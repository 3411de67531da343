env: Pendulum-v1
algorithm: a3c-ppo
gamma: 0.95
learning_rate: 2e-3
network: {activation: relu, log_std: 0}
schedule: linear
stop: {steps: 9.9e4}
