# A discrete task, by A3C on its defaults.
env: CartPole-v1
algorithm: a3c
stop: {return: 475, steps: 5e6}
