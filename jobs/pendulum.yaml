# A continuous task, with the method and its settings left to `auto`.
env: Pendulum-v1
stop: {return: -200, steps: 1e6}
