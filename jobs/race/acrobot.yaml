env: Acrobot-v1
algorithm: a3c-ppo
stop: {return: -100, steps: 2e6}
