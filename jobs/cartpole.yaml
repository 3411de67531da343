# A discrete task, on the defaults.
env: CartPole-v1
stop: {return: 475, steps: 5e6}
