env: CartPole-v1
algorithm: a3c-ppo
stop: {return: 475, steps: 2e6}
