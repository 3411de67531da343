env: CartPole-v1
workers: 0
network:
  hidden:
  - 8
stop:
  steps: 2000
tune:
  space:
    gamma:
      uniform:
      - 0.9
      - 1
  samples: 3
  seeds: 1
  scheduler: asha
  check_steps: 700
workdir: code
