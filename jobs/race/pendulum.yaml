env: Pendulum-v1
algorithm: a3c-ppo
workers: 2
epochs: 4
learning_rate: 2e-3
gamma: 0.95
network: {activation: relu, log_std: 0}
stop: {return: -250, steps: 2e6}
