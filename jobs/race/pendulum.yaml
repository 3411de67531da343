env: Pendulum-v1
algorithm: a3c-ppo
gamma: 0.95
network: {activation: relu, log_std: 0}
stop: {return: -250, steps: 2e6}
