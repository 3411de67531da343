env: CartPole-v1
workers: 0
network:
  hidden:
  - 8
stop:
  steps: 2000
tune:
  space:
    learning_rate:
    - 0.001
    - 0.01
  seeds: 2
workdir: code
