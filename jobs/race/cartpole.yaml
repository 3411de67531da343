env: CartPole-v1
algorithm: a3c-ppo
workers: 2
epochs: 4
learning_rate: 2e-3
stop: {return: 475, steps: 2e6}
