env: CartPole-v1
algorithm: a3c-ppo
learning_rate: 2e-3
epochs: 4
stop: {return: 475, steps: 1e6}
